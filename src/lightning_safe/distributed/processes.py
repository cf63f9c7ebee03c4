"""How much processor time other processes have had. Only Linux says; elsewhere it is 0."""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path


class Tree:
    """This machine's processes at one moment."""

    def __init__(self) -> None:
        self._children: dict[int, list[int]] = defaultdict(list)
        self._seconds: dict[int, float] = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError, IndexError):  # It has just ended.
                fields = (folder / "stat").read_bytes().rpartition(b")")[2].split()
                self._children[int(fields[1])].append(pid := int(folder.name))
                self._seconds[pid] = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")

    def seconds_of(self, pid: int) -> float:
        """Those of a process and of all that it has started, including those that have ended."""
        return self._seconds.get(pid, 0.0) + sum(map(self.seconds_of, self._children.get(pid, ())))

    def seconds_of_helpers(self) -> float:
        """Those of this process's children, apart from the other ranks that Lightning has started from it."""
        own = {None, os.environ.get("LOCAL_RANK"), _first_local_rank(os.getpid())}
        return sum(self.seconds_of(pid) for pid in self._children[os.getpid()] if _first_local_rank(pid) in own)


def _first_local_rank(pid: int) -> str | None:
    """The variable as it was when the program started."""
    with suppress(OSError):
        for entry in Path(f"/proc/{pid}/environ").read_bytes().split(b"\0"):
            if entry.startswith(b"LOCAL_RANK="):
                return os.fsdecode(entry.partition(b"=")[2])
    return None
