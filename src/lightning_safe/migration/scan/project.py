"""Follows references across a project's files, to tell which mentions are of Lightning's names."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from lightning_safe.migration import changes
from lightning_safe.migration.changes import Change
from lightning_safe.migration.scan.outline import OWN, SUPER, UNBOUND, Class, Mention, Outline

_LIGHTNING = re.compile(r"(?:pytorch_lightning|lightning(?:\.pytorch)?(?!\.(?:fabric|app)\b))(?=\.|$)")
_CALLBACKS = re.compile(r"Checkpoint|EarlyStopping|ProgressBar|Finetuning|Monitor$|Writer$|Averaging$|Callback$|Timer")
_STEP = re.compile(r"\(\)|[^.(]+")
_MEMBERS = {
    ("LightningModule", "trainer"): "Trainer",
    ("LightningDataModule", "trainer"): "Trainer",
    ("Trainer", "lightning_module"): "LightningModule",
    ("Trainer", "checkpoint_callback"): "ModelCheckpoint",
    ("Callback", "<Trainer>"): "Trainer",
    ("Callback", "<LightningModule>"): "LightningModule",
}
_PLAIN_BASES = ("object", "abc.", "typing.", "torch.nn.Module")
_DEEPEST = 30


@dataclass(frozen=True)
class Target:
    """Says what a reference leads to: a module, or a class or its instance, or a method of that.

    Attributes:
        path: The dotted path, for something of Lightning's that was reached by import.
        bases: The names of Lightning's classes that it is, or derives from.
        classes: The project's classes among those, each with its file.
        is_open: Whether it also derives from a class that we cannot read, which might define anything.
    """

    path: str = ""
    bases: tuple[str, ...] = ()
    classes: tuple[tuple[Outline, Class], ...] = ()
    is_open: bool = False
    method: str = ""

    @property
    def lineage(self) -> list[Class | str]:
        """Lists its classes, the most derived first."""
        return [*(cls for _, cls in self.classes), *self.bases]

    def defines(self, name: str) -> bool:
        return any(name in cls.defined for _, cls in self.classes)


class Project:
    """Resolves references among the outlines of a project's files."""

    def __init__(self, outlines: list[Outline]) -> None:
        self._outlines = outlines
        self._assigned = {name for outline in outlines for name in outline.assigned}
        self._by_path: dict[tuple[str, ...], Outline] = {}
        self._by_ending: dict[tuple[str, ...], list[Outline]] = defaultdict(list)
        for outline in outlines:
            file = outline.file.absolute()
            path = (file.parent if file.stem == "__init__" else file.with_suffix("")).parts
            self._by_path[path] = outline
            for start in range(len(path)):
                self._by_ending[path[start:]].append(outline)
        self._resolve = functools.cache(self._follow)
        self._readers = functools.cache(self._find_readers)
        self._definers = functools.cache(self._find_definers)

    def old_uses(self) -> Iterator[tuple[Path, Mention, Change]]:
        """Yields each mention that is of something removed, with its file and the change."""
        for outline in self._outlines:
            for mention in sorted(outline.mentions, key=lambda mention: (mention.cell or 0, mention.line)):
                if change := self._change(outline, mention):
                    yield outline.file, mention, change

    def _change(self, outline: Outline, mention: Mention) -> Change | None:
        if mention.kind == "names":
            return changes.imported(mention.reference)
        target, name = self._resolve(outline, mention.reference, 0), mention.name
        if mention.kind == "attributes" and target.path and (change := changes.imported(f"{target.path}.{name}")):
            return None if changes.imported(target.path) else change  # That is listed where it is named.
        found = (self._member_change(outline, mention, target, base) for base in target.bases)
        return next(filter(None, found), None)

    def _member_change(self, outline: Outline, mention: Mention, target: Target, base: str) -> Change | None:
        name = mention.name
        if mention.kind == "hooks":
            hook = changes.find("hooks", base, name)
            if hook and (any(map(target.defines, hook.successors)) or self._is_called(outline, target, hook)):
                return None
            return hook or changes.old_parameter(base, name, *mention.details)
        if mention.kind == "keywords":
            if target.defines(target.method or "__init__") or target.is_open:
                return None
            owner = f"{base}.{target.method}" if target.method not in ("", "__init__") else base
            return changes.find("keywords", owner, name) or changes.find("values", f"{owner}.{name}", mention.details)
        change = changes.find(mention.kind, base, name)
        if not change or target.defines(name) or target.is_open or target.method:
            return None
        if mention.kind != "attributes":
            return change
        # The object may be of any subclass, unless it is a class that was imported, or super().
        is_exact = bool(target.path) or mention.reference.endswith(SUPER)
        return (
            None if name in self._assigned or (not is_exact and target.lineage[0] in self._definers(name)) else change
        )

    def _is_called(self, outline: Outline, target: Target, hook: Change) -> bool:
        """Tells whether the project calls the method, on this class or one above or below it. Then it is a helper."""
        exactly, below = self._readers(hook.name)
        is_read = target.lineage[0] in below or not exactly.isdisjoint(target.lineage)
        return is_read or hook.name in outline.read_blindly

    def _find_readers(self, name: str) -> tuple[set[Class | str], set[Class | str]]:
        """Returns the classes on which an attribute is read, and those with all their bases."""
        targets = [
            self._resolve(outline, mention.reference, 0)
            for outline in self._outlines
            for mention in outline.mentions
            if mention.name == name and mention.kind == "attributes" and not mention.reference.endswith(SUPER)
        ]
        lineages = [target.lineage for target in targets if not target.method]
        return {each for lineage in lineages for each in lineage[:1]}, {
            each for lineage in lineages for each in lineage
        }

    def _find_definers(self, name: str) -> set[Class | str]:
        """Returns the classes that define a name or get it from a mixin, with all their bases."""
        targets = (
            self._resolve(outline, OWN + key, 0)
            for outline in self._outlines
            for key, cls in outline.classes.items()
            if name in cls.defined or len(cls.bases) > 1
        )
        return {each for target in targets if target.defines(name) for each in target.lineage}

    def _follow(self, outline: Outline, reference: str, depth: int) -> Target:
        if depth > _DEEPEST or not reference:
            return Target()
        if reference.startswith(UNBOUND):
            targets = (self._resolve(outline, module + reference[1:], depth + 1) for module in outline.starred)
            return next((target for target in targets if target.bases or target.classes), Target())
        steps = _STEP.findall(reference)
        dots = len(reference) - len(reference.lstrip(OWN))
        if dots == 1:
            return self._walk(self._class(outline, outline.classes[steps[0]], depth), steps[1:], depth)
        if package := _LIGHTNING.match(reference):
            return self._walk(Target(package[0]), _STEP.findall(reference[package.end() :]), depth)
        for end in range(len(steps) - 1, -1 if dots else 0, -1):
            if module := self._module(outline, dots, steps[:end]):
                inner = module.names.get(steps[end], UNBOUND + steps[end])
                return self._walk(self._resolve(module, inner, depth + 1), steps[end + 1 :], depth)
        return Target()

    def _module(self, importer: Outline, dots: int, parts: list[str]) -> Outline | None:
        """Finds an imported file in the importer's folder or above, or else as the sole fit. sys.path is unknown."""
        folder = importer.file.absolute().parent.parts
        if dots:
            return self._by_path.get((*folder[: max(0, len(folder) + 2 - dots)], *parts))
        above = (self._by_path.get((*folder[:end], *parts)) for end in range(len(folder), 0, -1))
        fitting = self._by_ending.get(tuple(parts), [])
        return next(filter(None, above), fitting[0] if len(fitting) == 1 else None)

    def _class(self, outline: Outline, cls: Class, depth: int) -> Target:
        bases = [(name, self._resolve(outline, name, depth + 1)) for name in cls.bases]
        return Target(
            bases=tuple(dict.fromkeys(name for _, base in bases for name in base.bases)),
            classes=tuple(dict.fromkeys([(outline, cls), *(each for _, base in bases for each in base.classes)])),
            is_open=any(
                base.is_open or not (base.bases or base.classes or not name or name.startswith(_PLAIN_BASES))
                for name, base in bases
            ),
        )

    def _walk(self, target: Target, steps: list[str], depth: int) -> Target:
        for step in steps:
            target = self._step(target, step, depth)
        return target

    def _step(self, target: Target, step: str, depth: int) -> Target:
        if target.method:
            return Target()
        if step == "()":
            return replace(target, path="")
        if step == SUPER:
            return replace(target, classes=target.classes[1:])
        if target.path and not target.bases:
            return Target(f"{target.path}.{step}", _lightning_classes(step))
        for outline, cls in target.classes:
            if step in cls.attributes:
                return self._resolve(outline, cls.attributes[step], depth + 1)
        member = next(filter(None, (_MEMBERS.get((base, step)) for base in target.bases)), None)
        if member:
            return Target(bases=_lightning_classes(member))
        # It makes a Trainer, and takes a Trainer's arguments.
        return replace(target, path="", method="__init__" if step == "from_argparse_args" else step)


def _lightning_classes(name: str) -> tuple[str, ...]:
    """Returns a class of Lightning's and its bases, as far as the table of changes names them."""
    if not name[:1].isupper():
        return ()
    return (name, "Callback") if _CALLBACKS.search(name) else (name,)
