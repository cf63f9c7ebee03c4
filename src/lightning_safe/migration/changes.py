"""Lists what Lightning 2 has removed or renamed, with the replacements, for live runs, `explain` and `scan`."""

import functools
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from lightning_safe.findings import Finding

ChangeKind = Literal["modules", "names", "attributes", "assignments", "hooks", "signatures", "keywords", "values"]

PACKAGES = ("pytorch_lightning", "lightning.pytorch")
_REFUSED_HOOKS = ("training_epoch_end", "validation_epoch_end", "test_epoch_end")
_MESSAGES: dict[ChangeKind, str] = {
    "modules": "the module {owner}.{name} is not in Lightning 2.",
    "names": "{owner}.{name} is not in Lightning 2.",
    "attributes": "{owner}.{name} is not in Lightning 2.",
    "assignments": "{owner}.{name} cannot be assigned in Lightning 2.",
    "hooks": "Lightning 2 never calls {owner}.{name}.",
    "signatures": "Lightning 2 does not pass {name} to {owner}.",
    "keywords": "{owner} has no argument {name} in Lightning 2.",
    "values": "{owner} cannot be {name} in Lightning 2.",
}
# Other libraries use these too, so they count only on an object or a function that is known to be Lightning's.
_COMMON_WORDS = frozenset(
    {
        "datamodule",
        "dims",
        "grad_norm",
        "mode",
        "model_size",
        "precision",
        "prefix",
        "round",
        "size",
        "summarize",
        "use_amp",
    }
)
_QUOTES = re.compile("['\"`\u2018\u2019\u201c\u201d\\\\*]")
_LONGEST = 2000


@dataclass(frozen=True)
class Change:
    """Describes one thing that worked in Lightning 1.x, or before.

    Attributes:
        owner: What it was part of: a package, a class, ``Class.method``, or for a value ``Class.argument``.
        position: For a hook's parameter, the number of arguments that the hook is given today.
        refused: Lightning refuses this parameter even if it has a default.
        shifted: The parameter that Python reports as missing when this one has taken its place.
        by_keyword: Lightning names the arguments that come after this parameter.
    """

    kind: ChangeKind
    owner: str
    name: str
    fix: str
    position: int = 0
    refused: bool = False
    shifted: str = ""
    by_keyword: bool = False

    @property
    def message(self) -> str:
        return _MESSAGES[self.kind].format(owner=self.owner, name=self.name)

    @property
    def is_refused_hook(self) -> bool:
        """Tells whether Lightning raises an error on seeing this hook, whatever it does and whoever calls it."""
        return self.kind == "hooks" and self.name in _REFUSED_HOOKS

    @property
    def successors(self) -> list[str]:
        """Lists the hooks that replace this one. A class that has one of them too is taken to serve both versions."""
        return [] if self.is_refused_hook else re.findall(r"\b(?:on_\w+|\w*state_dict|setup)\b", self.fix)

    def finding(self, where: str = "", evidence: str = "") -> Finding:
        return Finding("removed-api", self.message, where=where, evidence=evidence, fix=self.fix)


def find(kind: ChangeKind, owner: str, name: str) -> Change | None:
    return _table().get((kind, owner, name))


def replacement(kind: ChangeKind, owner: str, name: str) -> str:
    """Returns the advice for a change that is known to be in the table."""
    return _table()[kind, owner, name].fix


def every(kind: ChangeKind) -> list[Change]:
    """Lists the changes of one kind."""
    return [change for change in _table().values() if change.kind == kind]


def imported(path: str) -> Change | None:
    """Finds the change for a full dotted path, such as ``pytorch_lightning.plugins.DDPPlugin``, or for its start."""
    package = next((package for package in PACKAGES if path.startswith(f"{package}.")), None)
    if package is None:
        return None
    parts = path.removeprefix(f"{package}.").split(".")
    paths = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
    candidates = [(at, find("names", "", at) or find("names", "", part)) for at, part in zip(paths, parts, strict=True)]
    candidates += [(at, find("modules", "", at)) for at in paths]
    for name, change in candidates:
        if change is not None:
            fix = change.fix
            if package == "lightning.pytorch":
                fix = fix.replace("pytorch_lightning", package).replace("lightning_fabric", "lightning.fabric")
            return replace(change, owner=package, name=name, fix=fix)
    return None


def old_parameter(owner: str, hook: str, parameters: Sequence[str], optional: Collection[str]) -> Change | None:
    """Finds the first of a hook's parameters, after ``self``, that keeps Lightning 2 from calling it rightly.

    One that has a default and comes after today's is harmless: that is how a class supports both versions.
    """
    for index, name in enumerate(parameters):
        change = find("signatures", f"{owner}.{hook}", name)
        if change is None:
            continue
        # Where the count fits, only the name is old. But this hook kept its count, and gets another dictionary.
        fits = len(parameters) <= change.position and hook != "on_load_checkpoint"
        displaces = index < change.position and not change.by_keyword
        if change.refused or (not fits and (name not in optional or displaces)):
            return change
    return None


@functools.cache
def _table() -> dict[tuple[ChangeKind, str, str], Change]:
    sections: Any = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    changes = (change for kind, section in sections.items() for change in _read(kind, "", section))
    return {(change.kind, change.owner, change.name): change for change in changes}


def _read(kind: ChangeKind, owner: str, section: dict[str, Any]) -> Iterator[Change]:
    for names, entry in section.items():
        for name in names.split():
            path = f"{owner}.{name}" if owner else name
            if isinstance(entry, str):
                yield Change(kind, owner, name, entry.replace("{name}", name))
            elif "now" in entry:
                now = ["self", *filter(None, entry["now"].split(", "))]
                fix = f"define it as {name}({', '.join(now)}). {entry.get('advice', '')}".strip()
                shifted, by_keyword = entry.get("shifted", ""), entry.get("by_keyword", False)
                for old in entry["old"].split():
                    yield Change(kind, path, old, fix, len(now) - 1, old == entry.get("refused"), shifted, by_keyword)
            else:
                yield from _read(kind, path, entry)


def change_in(text: str, classes: Sequence[str] | None = None) -> Change | None:
    """Reads an error line, such as ``AttributeError: 'Trainer' object has no attribute 'lr_schedulers'``.

    Args:
        text: The error, with or without its type, quotes or anything before it.
        classes: The names of the Lightning classes of the object that lacks an attribute, if the object is at hand.
    """
    plain = " ".join(_QUOTES.sub("", text[:_LONGEST]).split())
    rules: dict[str, Callable[..., Change | None]] = {
        r"No module named ([\w.]+)": imported,
        r"cannot import name (\w+) from ([\w.]+)": lambda name, module: imported(f"{module}.{name}"),
        r"cannot import name (\w+)(?: |$)(?!from)": lambda name: (
            find("names", "", name) and imported(f"pytorch_lightning.{name}")
        ),
        r"module ([\w.]+) has no attribute (\w+)": lambda module, name: imported(f"{module}.{name}"),
        r"\b(\w+)(?: object)? has no attribute (\w+)": lambda cls, name: _member("attributes", cls, name, classes),
        r"property (\w+) of (\S+) object has no setter": lambda name, cls: _member("assignments", cls, name, classes),
        r"cant set attribute (hparams)": lambda name: find("assignments", "LightningModule", name),
        r"\b(?:(\w+)\.)?(\w+)\(\) got an unexpected keyword argument (\w+)": _keyword,
        r"\b(\w+)\(\) missing \d+ required positional arguments?: ([\w, ]+)": _missing,
        r"Support for (\w+) has been removed in v2": lambda name: find("hooks", "LightningModule", name),
        r"Remove the (optimizer_idx) argument": lambda name: find("signatures", "LightningModule.training_step", name),
        r"\b((?:un)?toggle_optimizer)\(\) takes 2 positional": lambda name: find(
            "keywords", f"LightningModule.{name}", "optimizer_idx"
        ),
        r"invalid (accelerator|strategy) name: \w+=(\w+)": lambda argument, name: find(
            "values", f"Trainer.{argument}", name
        ),
        r"mode can be m\w\w, m\w\w,? (?:but )?got (auto)": lambda name: find("values", "ModelCheckpoint.mode", name),
    }
    changes = (rule(*match.groups()) for pattern, rule in rules.items() if (match := re.search(pattern, plain)))
    return next(filter(None, changes), None)


def _member(kind: ChangeKind, cls: str, name: str, classes: Sequence[str] | None) -> Change | None:
    if classes is None:
        endings = {change.owner: change.owner.removeprefix("Lightning").removeprefix("TQDM") for change in every(kind)}
        classes = [owner for owner, ending in endings.items() if cls.endswith(ending) and owner != "LightningModule"]
        if not classes and name not in _COMMON_WORDS and cls not in ("NoneType", "Namespace"):
            classes = ["LightningModule"]
    return next(filter(None, (find(kind, owner, name) for owner in classes)), None)


def _keyword(cls: str | None, function: str, name: str) -> Change | None:
    if cls is not None:
        return find("keywords", cls if function == "__init__" else f"{cls}.{function}", name)
    # Before 3.10, Python did not name the class.
    matches = (change for change in every("keywords") if change.name == name and name not in _COMMON_WORDS)
    return next((change for change in matches if (change.owner.partition(".")[2] or "__init__") == function), None)


def _missing(hook: str, names: str) -> Change | None:
    missing = re.findall(r"\w+", names)
    changes = [change for change in every("signatures") if change.owner.endswith(f".{hook}")]
    found = [change for change in changes if change.name in missing or change.shifted in missing]
    if len({change.owner for change in found}) < 2:
        return next(iter(found), None)
    # The text does not say whether the class is a module or a callback.
    name = found[0].name
    return Change("signatures", hook, name, f"remove the parameter {name}. {found[0].fix.partition('). ')[2]}".strip())
