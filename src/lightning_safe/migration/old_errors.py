"""Finds the change in Lightning that an error's text speaks of."""

import re
from collections.abc import Callable, Sequence

from lightning_safe.migration.changes import Change, ChangeKind, every, find, imported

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
