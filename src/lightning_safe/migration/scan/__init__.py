"""Finds the uses of what Lightning 2 has removed in a project's source, without running any of it."""

import ast
import io
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from charset_normalizer import from_bytes
from charset_normalizer.utils import any_specified_encoding

from lightning_safe.migration.scan.outline import Outline, outline
from lightning_safe.migration.scan.project import Project

# None of these swallows ASCII letters after a stray byte: the first three are Unicode, and UTF-16 and UTF-32 count only
# with a byte order mark. Latin-1 takes any bytes, so there is always a match.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_SOURCE = re.compile(r"[^.].*\.(?:py|ipynb)", re.I)
_NOT_THE_PROJECTS = {"site-packages", "dist-packages", "node_modules", "__pycache__", "__MACOSX"}
_MARKS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")
_CELL_MAGIC = re.compile(r"\s*%%(\w+)(.*)")
_MAGICS_AROUND_PYTHON = {"time", "timeit", "capture", "prun", "debug"}
_TIMED = re.compile(r"(?m)^([ \t]*)%time(?:it)? +(?=\w)")
_IPYTHON_LINE = re.compile(
    r"(?m)^([ \t]*)(?:(?:[\w, ]+= *)?[%!?](?!=)|(?:pip|conda|cd|ls) +[\w./~-]|[\w.]+\?\??$)(?:.*\\\n)*.*"
)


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

    files = dict.fromkeys(file for path in paths for file in _files(path, on_error))
    project = Project([each for file in files if (each := _read(file, result.unread))])
    notes = (Note(str(file), at.cell, at.line, change.message, change.fix) for file, at, change in project.old_uses())
    result.files, result.uses = len(files), list(dict.fromkeys(notes))
    return result


def _read(file: Path, unread: list[Note]) -> Outline | None:
    trees: list[tuple[int | None, str, ast.Module]] = []
    try:
        for cell, text in _cells(file):
            try:
                trees.append((cell, text, _parse(text, is_cell=cell is not None)))
            except SyntaxError as error:
                unread.append(Note(str(file), cell, error.lineno, error.msg))
        return outline(file, trees)
    except (OSError, ValueError) as error:
        unread.append(Note(str(file), None, None, getattr(error, "strerror", "") or str(error)))
    except (RecursionError, MemoryError):
        unread.append(Note(str(file), None, None, "it is nested too deeply"))
    return None


def _files(path: Path, on_error: Callable[[OSError], None]) -> Iterator[Path]:
    """Yields the scripts and notebooks under a path, but not those in hidden folders and environments below it."""
    if not path.is_dir():
        yield path
        return
    for folder, folders, names in os.walk(path, onerror=on_error):
        folders[:] = sorted(name for name in folders if _is_the_projects(Path(folder, name)))
        found = (Path(folder, name) for name in sorted(names) if _SOURCE.fullmatch(name))
        yield from filter(os.path.isfile, found)


def _cells(file: Path) -> list[tuple[int | None, str]]:
    """Returns a notebook's Python cells, numbered among all its cells from 1, or a script as one with no number."""
    text = io.StringIO(_decode(file.read_bytes()), newline=None).read()  # Every line ending becomes "\n".
    if file.suffix.lower() != ".ipynb":
        return [(None, text)]
    try:
        notebook = json.loads(text)
        if notebook.get("metadata", {}).get("language_info", {}).get("name", "python").lower() != "python":
            return []
        numbered = enumerate(notebook["cells"], start=1)
        return [(number, "".join(cell["source"])) for number, cell in numbered if cell["cell_type"] == "code"]
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ValueError("it is not a notebook of format 4") from None


def _parse(text: str, is_cell: bool) -> ast.Module:
    """Parses a script, or a cell that may hold IPython's own syntax."""
    with warnings.catch_warnings(action="ignore"):  # Such as for an invalid escape in a string.
        try:
            return ast.parse(text)
        except SyntaxError:
            if not is_cell:
                raise
            return ast.parse(_without_ipython(text))


def _is_the_projects(folder: Path) -> bool:
    is_environment = any(os.path.exists(folder / mark) for mark in _MARKS_OF_AN_ENVIRONMENT)
    return not (is_environment or folder.name.startswith(".") or folder.name in _NOT_THE_PROJECTS)


def _without_ipython(cell: str) -> str:
    """Replaces IPython's magics and shell lines by ``pass``. Every line keeps its number."""
    magic = _CELL_MAGIC.match(cell)
    if magic and magic[1] not in _MAGICS_AROUND_PYTHON and not magic[2].strip().endswith(".py"):
        return ""
    return _IPYTHON_LINE.sub(lambda line: f"{line[1]}pass" + "\n" * line[0].count("\n"), _TIMED.sub(r"\1", cell))


def _decode(data: bytes) -> str:
    """Decodes a file as its ``coding:`` line says, or else by the first of the usual encodings that fits.

    With ``chunk_size=0`` the library does not judge whether the text looks like prose, which code does not.
    """
    encodings = [*filter(None, [any_specified_encoding(data, search_zone=256)]), *_ENCODINGS]
    return str(from_bytes(data, steps=1, chunk_size=0, cp_isolation=encodings)[0])
