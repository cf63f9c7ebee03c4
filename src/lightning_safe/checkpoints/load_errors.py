"""Says why a checkpoint did not load."""

import pickle
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from lightning_safe.checkpoints import files
from lightning_safe.findings import Finding, listed

_COMPILED = "_orig_mod."


class FailedLoad(NamedTuple):
    """Describes a restore that raised.

    Attributes:
        file: The local file, if it was read with ``torch.load``.
        contents: ``None`` if the error came while the file was read.
    """

    path: str
    file: Path | None
    contents: Mapping[str, Any] | None


def explain(load: FailedLoad, error: BaseException, model: nn.Module, for_training: bool) -> Finding | None:
    """Returns why a load failed, with a valid file beside it if there is one; or ``None`` if that is not known."""
    if load.contents is not None:
        finding = _in_contents(load.path, load.contents, error, model)
    else:
        finding = _in_file(load.file, error) if load.file else None
    # Its neighbours were most likely saved by the same code, and would fail in the same way.
    if finding is None or load.file is None or finding.id in ("checkpoint-blocked", "checkpoint-compiled"):
        return finding
    other = files.newest_valid(load.file, for_training)
    return (
        replace(finding, details=(*finding.details, f"the newest valid file beside it: {other}")) if other else finding
    )


def unreadable(path: Path) -> Finding:
    """Returns the finding for a file that is missing or damaged."""
    if path.exists():
        return Finding(
            "checkpoint-damaged",
            f"{path} is cut short or damaged.",
            evidence=f"confirmed: its {path.stat().st_size:,} bytes lack the index that ends every file of torch.save.",
            fix="copy it again if it is a copy, or load an earlier checkpoint.",
        )
    reason = f"is a link to {path.readlink()}, which does not exist" if path.is_symlink() else "does not exist"
    return Finding(
        "checkpoint-missing",
        f"{path} {reason}.",
        fix="correct the path. A relative one starts at the working directory, and every node must see the file.",
    )


def how_to_unblock(classes: list[str]) -> str:
    return (
        f"If you trust the file, load it with weights_only=False, or allow {listed(classes)} with "
        "torch.serialization.add_safe_globals."
    )


def _in_file(path: Path, error: BaseException) -> Finding | None:
    kind = files.kind_of(path)
    if kind in ("missing", "damaged"):
        return unreadable(path)
    if kind == "foreign" or path.is_dir():
        return _foreign(str(path), "it is a folder" if path.is_dir() else "it has no pytorch-lightning_version entry")
    if isinstance(error, pickle.UnpicklingError) and (classes := files.blocking_classes(path)):
        return Finding(
            "checkpoint-blocked",
            f"{path} holds {listed(classes)}, which torch refuses to load under weights_only=True, its default.",
            fix=f"save only plain values from now on, such as str(path). {how_to_unblock(classes)}",
        )
    return None


def _foreign(path: str, evidence: str) -> Finding:
    return Finding(
        "checkpoint-foreign",
        f"{path} is not a checkpoint file of Lightning's.",
        evidence=f"confirmed: {evidence}.",
        fix="give ckpt_path a file that a Trainer saved. Load bare weights with model.load_state_dict instead.",
    )


def _in_contents(path: str, contents: Mapping[str, Any], error: BaseException, model: nn.Module) -> Finding | None:
    if isinstance(error, KeyError) and error.args == ("state_dict",) and "state_dict" not in contents:
        return _foreign(path, "it has no state_dict entry")
    if isinstance(error, KeyError) and "contains only the model" in str(error):
        return Finding(
            "checkpoint-weights-only",
            f"{path} holds only weights, and training cannot resume without the optimizer's state.",
            fix="resume from a file saved without save_weights_only=True. To train anew from these weights, use "
            f"{type(model).__name__}.load_from_checkpoint(path), and give fit no ckpt_path.",
        )
    if isinstance(error, RuntimeError) and "in loading state_dict" in str(error) and "state_dict" in contents:
        return _mismatch(path, contents["state_dict"], model)
    return None


def _mismatch(path: str, saved: Mapping[str, Any], model: nn.Module) -> Finding | None:
    # Not state_dict(), which is a collective in a sharded model.
    own: dict[str, Any] = dict(model.named_parameters(remove_duplicate=False))
    buffers = dict(model.named_buffers(remove_duplicate=False))
    missing = [name for name in own if name not in saved]
    own |= buffers
    extra = [name for name in saved if name not in own and not name.endswith("_extra_state")]
    plain = {name.replace(_COMPILED, "") for name in own}
    if extra and all(name.replace(_COMPILED, "") in plain for name in extra):
        was_compiled = _COMPILED in extra[0]
        return Finding(
            "checkpoint-compiled",
            f"{path} was saved {'with' if was_compiled else 'without'} torch.compile round a layer, and this model "
            f"differs in that: torch.compile adds {_COMPILED} to the names of weights.",
            evidence=f"confirmed: apart from {_COMPILED}, the model has {extra[0]} and the file's other names.",
            fix="compile the same layers as when it was saved, or rename the keys in on_load_checkpoint. "
            "layer.compile() keeps the names as they are.",
        )
    shapes = [
        f"{name} is {tuple(saved[name].shape)} in the file and {tuple(value.shape)} in the model"
        for name, value in own.items()
        if hasattr(saved.get(name), "shape") and not nn.parameter.is_lazy(value) and saved[name].shape != value.shape
    ]
    names = {"only in the file": extra, "only in the model": missing}
    details = (*shapes[:5], *(f"{label}: {listed(found, 5)}" for label, found in names.items() if found))
    if not details:
        return None
    return Finding(
        "checkpoint-mismatch",
        f"{path} was saved from a model with other {'shapes' if shapes else 'layers'}.",
        details=details,
        fix=f"build the model with the arguments that it was saved with, as {type(model).__name__}."
        "load_from_checkpoint does. To load only the layers that both have, set model.strict_loading = False; their "
        "shapes must still agree.",
    )
