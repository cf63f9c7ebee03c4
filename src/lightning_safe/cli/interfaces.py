"""Reads ``NCCL_SOCKET_IFNAME`` as NCCL does, against this machine's network interfaces. Linux only, like NCCL."""

import ctypes
import socket
from collections.abc import Iterator, Mapping

from lightning_safe.findings import Finding, listed

_FAMILIES = {"AF_INET": socket.AF_INET, "AF_INET6": socket.AF_INET6}


class _Address(ctypes.Structure):
    """Mirrors the start of libc's ``struct ifaddrs``. A socket address starts with its family."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("family", ctypes.POINTER(ctypes.c_ushort)),
    )


def nccl_setting_problems(variables: Mapping[str, str]) -> Iterator[Finding]:
    """Yields a finding if ``NCCL_SOCKET_IFNAME`` selects no interface that NCCL can use."""
    setting = variables.get("NCCL_SOCKET_IFNAME", "")
    if len(setting) < 2:  # NCCL then chooses for itself.
        return
    family = _FAMILIES.get(variables.get("NCCL_SOCKET_FAMILY", ""))
    names = _with_addresses({family} if family else set(_FAMILIES.values()))
    if names and not any(selects(setting, name) for name in names):
        yield Finding(
            "nccl-setup",
            f"NCCL_SOCKET_IFNAME={setting!r} selects no network interface, so NCCL cannot start on this machine.",
            evidence=f"confirmed: those with an address that NCCL can use are {listed(names)}.",
            fix="name the one that reaches the other nodes, or unset the variable.",
        )


def selects(setting: str, name: str) -> bool:
    """Tells whether the setting selects this interface.

    It is a list of prefixes. ``=`` before it makes them whole names, and ``^`` before that excludes them.
    """
    rest = setting.removeprefix("^")
    entries = [entry for part in rest.removeprefix("=").split(",") if (entry := part.partition(":")[0])]
    named = not entries or (name in entries if rest.startswith("=") else name.startswith(tuple(entries)))
    return named != setting.startswith("^")


def _with_addresses(families: set[socket.AddressFamily]) -> list[str]:
    """Lists the interfaces that have an address of these families. Python's own list does not say which do."""
    libc, first, names = ctypes.CDLL(None), ctypes.c_void_p(), set()
    if libc.getifaddrs(ctypes.byref(first)) != 0:
        return []
    pointer = first.value
    while pointer:
        entry = _Address.from_address(pointer)
        if entry.family and entry.family[0] in families:
            names.add(entry.name.decode(errors="replace"))
        pointer = entry.next
    libc.freeifaddrs(first)
    return sorted(names)
