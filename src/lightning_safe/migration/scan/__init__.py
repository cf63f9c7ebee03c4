"""Finds the uses of what Lightning 2 has removed in a project's source, without running any of it."""

import ast
from dataclasses import dataclass, field
from pathlib import Path

from lightning_safe.migration.scan import sources
from lightning_safe.migration.scan.outline import Outline, outline
from lightning_safe.migration.scan.project import Project


@dataclass(frozen=True)
class Note:
    """Says something about a place. ``cell`` is a notebook's, and ``line`` then counts within it."""

    file: str
    cell: int | None
    line: int | None
    message: str
    fix: str = ""

    @property
    def place(self) -> str:
        return ":".join(map(str, filter(None, [self.file, self.cell and f"cell {self.cell}", self.line])))


@dataclass
class Scan:
    files: int = 0
    uses: list[Note] = field(default_factory=list)
    unread: list[Note] = field(default_factory=list)


def scan(paths: list[Path]) -> Scan:
    """Returns the old uses in these files and folders, and the files that could not be read."""
    result = Scan()

    def on_error(error: OSError) -> None:
        result.unread.append(Note(str(error.filename), None, None, error.strerror or str(error)))

    files = dict.fromkeys(file for path in paths for file in sources.files(path, on_error))
    project = Project([each for file in files if (each := _read(file, result.unread))])
    notes = (Note(str(file), at.cell, at.line, change.message, change.fix) for file, at, change in project.old_uses())
    result.files, result.uses = len(files), list(dict.fromkeys(notes))
    return result


def _read(file: Path, unread: list[Note]) -> Outline | None:
    trees: list[tuple[int | None, str, ast.Module]] = []
    try:
        for cell, text in sources.cells(file):
            try:
                trees.append((cell, text, sources.parse(text, is_cell=cell is not None)))
            except SyntaxError as error:
                unread.append(Note(str(file), cell, error.lineno, error.msg))
        return outline(file, trees)
    except (OSError, ValueError) as error:
        unread.append(Note(str(file), None, None, getattr(error, "strerror", "") or str(error)))
    except (RecursionError, MemoryError):
        unread.append(Note(str(file), None, None, "it is nested too deeply"))
    return None
