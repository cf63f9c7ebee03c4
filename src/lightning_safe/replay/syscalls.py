"""Installs a seccomp filter, with which Linux keeps a process from changing anything outside its own memory."""

import ctypes
import errno
import os
import platform
import struct
import sys

# By name, a call's numbers on x86-64 and on ARM64. Any call that is not listed fails.
_Numbers = dict[str, tuple[int, int | None]]
# fmt: off
_HARMLESS: _Numbers = {
    "read": (0, 63), "readv": (19, 65), "pread64": (17, 67), "write": (1, 64), "writev": (20, 66),
    "pwrite64": (18, 68), "lseek": (8, 62), "dup": (32, 23), "dup2": (33, None), "dup3": (292, 24), "fcntl": (72, 25),
    "flock": (73, 32), "pipe2": (293, 59), "poll": (7, None), "ppoll": (271, 73), "pselect6": (270, 72),
    "stat": (4, None), "fstat": (5, 80), "lstat": (6, None), "newfstatat": (262, 79), "statx": (332, 291),
    "statfs": (137, 43), "fstatfs": (138, 44), "access": (21, None), "faccessat": (269, 48), "getcwd": (79, 17),
    "chdir": (80, 49), "readlink": (89, None), "readlinkat": (267, 78), "getdents64": (217, 61),
    "mmap": (9, 222), "mprotect": (10, 226), "munmap": (11, 215), "mremap": (25, 216), "madvise": (28, 233),
    "brk": (12, 214), "futex": (202, 98), "set_robust_list": (273, 99), "rseq": (334, 293), "sched_yield": (24, 124),
    "sched_getaffinity": (204, 123), "rt_sigaction": (13, 134), "rt_sigprocmask": (14, 135), "rt_sigreturn": (15, 139),
    "sigaltstack": (131, 132), "nanosleep": (35, 101), "clock_nanosleep": (230, 115), "clock_gettime": (228, 113),
    "gettimeofday": (96, 169), "times": (100, 153), "getrusage": (98, 165), "prlimit64": (302, 261),
    "getpid": (39, 172), "getppid": (110, 173), "gettid": (186, 178), "getuid": (102, 174), "geteuid": (107, 175),
    "getgid": (104, 176), "getegid": (108, 177), "umask": (95, 166), "uname": (63, 160), "sysinfo": (99, 179),
    "getrandom": (318, 278), "arch_prctl": (158, None), "exit": (60, 93), "exit_group": (231, 94),
}
# These report success and do nothing, so that a step goes on to its fault.
_SKIPPED: _Numbers = {
    "mkdir": (83, None), "mkdirat": (258, 34), "rmdir": (84, None), "unlink": (87, None), "unlinkat": (263, 35),
    "rename": (82, None), "renameat": (264, 38), "renameat2": (316, 276), "link": (86, None), "linkat": (265, 37),
    "symlink": (88, None), "symlinkat": (266, 36), "chmod": (90, None), "fchmod": (91, 52), "fchmodat": (268, 53),
    "utimensat": (280, 88), "truncate": (76, 45), "ftruncate": (77, 46), "fallocate": (285, 47), "fsync": (74, 82),
    "fdatasync": (75, 83), "msync": (26, 227), "creat": (85, None),
}
_INSPECTED: _Numbers = {"open": (2, None), "openat": (257, 56), "close": (3, 57), "clone": (56, 220), "ioctl": (16, 29)}
# fmt: on
# The column above, and the kernel's AUDIT_ARCH.
_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16  # Offsets in struct seccomp_data.
_CLONE_THREAD = 0x10000
_PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SECCOMP_MODE_FILTER = 22, 38, 2

_Program = list[tuple[int, int, int, int]]
_ALLOW: _Program = [(_RETURN, 0, 0, 0x7FFF0000)]


def forbid_side_effects() -> bool:
    """Installs the filter until the process ends. Returns False if this machine cannot do it.

    Descriptor 0 must be /dev/null.
    """
    if platform.machine() not in _MACHINES or sys.maxsize < 2**32:
        return False
    program = _filter(*_MACHINES[platform.machine()])
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
    prctl(_PR_SET_NO_NEW_PRIVS, word(1), word(0), word(0), word(0))
    return bool(prctl(_PR_SET_SECCOMP, word(_SECCOMP_MODE_FILTER), header, word(0), word(0)) == 0)


def _filter(column: int, architecture: int) -> _Program:
    """Builds the filter's BPF program for one architecture."""
    skip = _answer(0)
    # A skipped `open` returns 0, so whatever is written goes to /dev/null. A caller that wants to update a file would
    # take that for its contents, so it is told that the disk is read-only.
    opening = [
        *_when(_IF_ANY_BIT, os.O_WRONLY | os.O_TRUNC | os.O_APPEND | os.O_EXCL, skip),
        *_when(_IF_ANY_BIT, os.O_RDWR | os.O_CREAT, _answer(errno.EROFS)),
        *_ALLOW,
    ]
    rules = {
        **dict.fromkeys(_HARMLESS, _ALLOW),
        **dict.fromkeys(_SKIPPED, skip),
        "open": _argument(1) + opening,
        "openat": _argument(2) + opening,
        "close": _argument(0) + _when(_IF_EQUAL, 0, skip) + _ALLOW,
        "clone": _argument(0) + _when(_IF_ANY_BIT, _CLONE_THREAD, _ALLOW) + _answer(errno.EPERM),
        "ioctl": _answer(errno.ENOTTY),
    }
    calls = [(_LOAD, 0, 0, _NUMBER)]
    for name, numbers in (_HARMLESS | _SKIPPED | _INSPECTED).items():
        if (number := numbers[column]) is not None:
            calls += _when(_IF_EQUAL, number, rules[name])
    unknown = _answer(errno.ENOSYS)  # On this error the C library falls back to an older call.
    return [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), *unknown, *calls, *unknown]


def _when(test: int, value: int, then: _Program) -> _Program:
    return [(test, 0, len(then), value), *then]


def _argument(index: int) -> _Program:
    return [(_LOAD, 0, 0, _ARGUMENTS + 8 * index)]


def _answer(error: int) -> _Program:
    return [(_RETURN, 0, 0, 0x50000 | error)]
