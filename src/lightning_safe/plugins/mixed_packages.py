"""Names the package of each object, where a Trainer has been given some from the other Lightning."""

import re
from collections.abc import Iterable
from typing import Any

from torch.nn import Module

from lightning_safe.core import torch_internals
from lightning_safe.core.frames import stack, unwound, user_line, user_place
from lightning_safe.core.reporting import Reporter
from lightning_safe.core.usercode import inherits, items_of
from lightning_safe.findings import Finding, listed
from lightning_safe.host.namespaces import STANDALONE, UNIFIED, namespace_of

_ID = "mixed-imports"
_ROLES = {
    "LightningModule": "model",
    "LightningDataModule": "data module",
    "Callback": "callback",
    "Logger": "logger",
    "Strategy": "strategy",
    "Accelerator": "accelerator",
    "Profiler": "profiler",
}
_SYMPTOMS = ("Expected a parent", "single import style")


def annotate(error: Exception, values: Iterable[object], namespace: str, report: Reporter) -> bool:
    """Adds a note to an error that comes from mixing the two packages, and returns whether it did.

    Many mixes train, so an error counts only if Lightning raised it about one of the foreign objects.
    """
    objects, text = _bound(values), str(error)
    foreign = [part for part in objects if namespace_of(part) != namespace]
    is_about_one = user_line(unwound(error)) is None and any(_is_about(part, text) for part in foreign)
    if not foreign or not (is_about_one or any(symptom in text for symptom in _SYMPTOMS)):
        return False
    if hasattr(error, "__notes__"):  # One that was written earlier knew fewer of the objects.
        error.__notes__ = [note for note in error.__notes__ if f"lightning-safe[{_ID}]" not in note]
    message = f"the Trainer is {namespace}'s, and refuses objects from {_other(namespace)}, which is a separate copy."
    report.annotate(error, [_finding(message, objects, namespace)])
    return True


def unrecognised_checkpoints(trainer: Any, namespace: str) -> list[Finding]:
    """Finds a checkpoint callback from the other Lightning.

    Such a callback runs, but the Trainer adds its own beside it, and ``ckpt_path="best"`` asks that one.
    """
    if not any(inherits(part, "Checkpoint") and namespace_of(part) != namespace for part in trainer.callbacks):
        return []
    message = (
        f"the Trainer is {namespace}'s, and does not know a checkpoint callback from {_other(namespace)} as one: "
        'trainer.checkpoint_callback and ckpt_path="best" do not use it.'
    )
    return [_finding(message, _bound(parts_of(trainer)), namespace)]


def parts_of(trainer: object) -> list[object]:
    """Returns the objects that a Trainer holds. If its constructor has failed, any of them may be ``None``."""
    names = ("lightning_module", "datamodule", "strategy", "callbacks", "loggers")
    return [getattr(trainer, name, None) for name in names]


def _is_about(part: object, text: str) -> bool:
    role, name = _role(part), type(part).__name__
    if role in ("model", "strategy", "accelerator", "plugin"):
        return re.search(rf"\b{re.escape(name)}\b", text) is not None
    if inherits(part, "Checkpoint") and f"more than one stateful callback of type `{name}`" in text:
        return True  # The second is the one that the Trainer has added, not knowing the first.
    # Lightning takes what it does not recognise for a list of callbacks or loggers, or for a loader.
    return f"'{name}' object is not iterable" in text or (role == "data module" and "invalid dataloader" in text)


def _other(namespace: str) -> str:
    return UNIFIED if namespace == STANDALONE else STANDALONE


def _bound(values: Iterable[object]) -> list[object]:
    """Returns the objects among these that belong to one Lightning.

    A list of samples may stand for a loader, so a list is read only if it starts with one of Lightning's objects.
    """
    lists = (value for value in values if not (isinstance(value, list) and value and not namespace_of(value[0])))
    parts = (part for value in lists for part in items_of(value))
    plain = (torch_internals.uncompiled(part) if isinstance(part, Module) else part for part in parts)
    return list({id(part): part for part in plain if namespace_of(part)}.values())


def _role(part: object) -> str:
    return next((role for base, role in _ROLES.items() if inherits(part, base)), "plugin")


def _finding(message: str, objects: list[object], namespace: str) -> Finding:
    details = []
    for package in namespace, _other(namespace):
        names = [f"the {_role(part)} {type(part).__name__}" for part in objects if namespace_of(part) == package]
        details += [f"from {package}: {listed(list(dict.fromkeys(names)), most=20)}"] if names else []
    wanted = next((namespace_of(part) for part in objects if _role(part) == "model"), None)
    fix = f"import them all from {wanted}, as the model is" if wanted else "import them all from one of the two"
    return Finding(_ID, message, where=user_place(stack()), fix=f"{fix}, the Trainer too.", details=tuple(details))
