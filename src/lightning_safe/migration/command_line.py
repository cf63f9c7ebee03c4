"""Provides 1.x's ``add_argparse_args`` and ``from_argparse_args``, with the options of every version from 1.0 to 1.9.

Under ``lightning-safe run``, the stock Trainer gets them too.
"""

import argparse
import ast
import inspect
import re
from collections.abc import Callable
from contextlib import suppress
from types import MethodType
from typing import Any

from lightning_safe.core.frames import Line, stack
from lightning_safe.core.usercode import is_loading
from lightning_safe.migration.old_reads import expects_none_for_max_steps

_TRUTH = dict.fromkeys(("y", "yes", "t", "true", "on", "1"), True)
_TRUTH |= dict.fromkeys(("n", "no", "f", "false", "off", "0"), False)
# A longer block under a handler of every error is the whole program, and no test of the version.
_LONGEST_ATTEMPT = 3


# argparse shows these functions' names when it refuses a value.
def boolean(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise ValueError(text)
    return _TRUTH[text.lower()]


def boolean_or_word(text: str) -> bool | str:
    return _TRUTH.get(text.lower(), text)


def boolean_or_count(text: str) -> int:
    return _TRUTH[text.lower()] if text.lower() in _TRUTH else int(text)


def number(text: str) -> float:
    try:
        return int(text)
    except ValueError:
        return float(text)


def count_or_indices(text: str) -> int | str:
    return text if "," in text else int(text)


def bits_or_name(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def _options(kind: Callable[[str], Any], names: str, **defaults: Any) -> dict[str, dict[str, Any]]:
    alone = {"nargs": "?", "const": True} if kind in (boolean, boolean_or_word, boolean_or_count) else {}
    options = dict.fromkeys(names.split()) | defaults
    return {name: {"type": kind, "default": default, **alone} for name, default in options.items()}


# Each default is that of the last version with the option, but for accumulate_grad_batches: scripts multiply by it.
OPTIONS = {
    **_options(
        boolean,
        "auto_select_gpus automatic_optimization benchmark checkpoint_callback enable_pl_optimizer "
        "prepare_data_per_node terminate_on_nan",
        detect_anomaly=False,
        enable_checkpointing=True,
        enable_model_summary=True,
        enable_progress_bar=True,
        inference_mode=True,
        logger=True,
        move_metrics_to_cpu=False,
        reload_dataloaders_every_epoch=False,
        replace_sampler_ddp=True,
        stochastic_weight_avg=False,
        sync_batchnorm=False,
    ),
    **_options(boolean_or_word, "deterministic profiler", auto_lr_find=False, auto_scale_batch_size=False),
    **_options(boolean_or_count, "", fast_dev_run=False),
    **_options(
        int,
        "flush_logs_every_n_steps ipus max_epochs min_epochs min_steps num_processes progress_bar_refresh_rate "
        "truncated_bptt_steps",
        accumulate_grad_batches=1,
        check_val_every_n_epoch=1,
        log_every_n_steps=50,
        max_steps=-1,
        num_nodes=1,
        num_sanity_val_steps=2,
        process_position=0,
        reload_dataloaders_every_n_epochs=0,
    ),
    **_options(
        number,
        "gradient_clip_val limit_predict_batches limit_test_batches limit_train_batches limit_val_batches "
        "val_check_interval",
        overfit_batches=0.0,
        track_grad_norm=-1,
    ),
    **_options(count_or_indices, "gpus tpu_cores"),
    **_options(bits_or_name, "", precision=32),
    **_options(
        str,
        "accelerator amp_backend amp_level default_root_dir devices distributed_backend gradient_clip_algorithm "
        "log_gpu_memory max_time plugins resume_from_checkpoint strategy weights_save_path",
        multiple_trainloader_mode="max_size_cycle",
        weights_summary="top",
    ),
}


def add_argparse_args(
    cls: type, /, parent_parser: argparse.ArgumentParser, *, use_argument_group: bool = True
) -> argparse.ArgumentParser:
    """Adds the Trainer options of Lightning 1.x to a parser, or without ``use_argument_group`` to a copy of it."""
    parser = parent_parser if use_argument_group else argparse.ArgumentParser(parents=[parent_parser], add_help=False)
    # A script may have an option of its own under a name that only another version had. It wins, before or after ours.
    group = parser.add_argument_group("pl.Trainer", conflict_handler="error")
    options = OPTIONS | (_options(int, "max_steps") if expects_none_for_max_steps() else {})
    for name, option in sorted(options.items()):
        with suppress(argparse.ArgumentError):
            group.add_argument(f"--{name}", **option)
    for container in (parser, *parser._action_groups):  # noqa: SLF001
        container.conflict_handler = "resolve"
    return parser


def parse_argparser(cls: type, /, arg_parser: argparse.ArgumentParser | argparse.Namespace) -> argparse.Namespace:
    """Parses the command line. As in 1.x, a switch whose value is ``None`` was given without one, and is on."""
    given = vars(arg_parser.parse_args() if isinstance(arg_parser, argparse.ArgumentParser) else arg_parser)
    switches = (name for name, option in OPTIONS.items() if isinstance(option["default"], bool))
    return argparse.Namespace(**given | {name: True for name in switches if given.get(name, False) is None})


def from_argparse_args(cls: type, /, args: Any, **kwargs: Any) -> Any:
    """Builds a Trainer from those of the parsed options that are its own. ``kwargs`` override them."""
    given = vars(parse_argparser(cls, args) if isinstance(args, argparse.ArgumentParser) else args)
    return cls(**{name: given[name] for name in _taken_by(cls) if name in given} | kwargs)


def _taken_by(cls: type) -> list[str]:
    """Lists the options that a Trainer class takes, without SafeTrainer's own: a script's ``--ignore`` is not ours."""
    names: list[str] = []
    for base in cls.__mro__:
        package = base.__module__.partition(".")[0]
        if package == "lightning_safe" or "__init__" not in vars(base):
            continue
        parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[1:]
        names += [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if package in ("pytorch_lightning", "lightning"):
            return [*names, *OPTIONS]
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return names


class _OnlyWhenWrittenOut:
    """Hides a class method from ``hasattr`` and ``try``, since that is how a healthy script tells 1.x from 2."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __get__(self, instance: object, owner: type) -> MethodType:
        name, frame = self.function.__name__, inspect.currentframe()
        caller = frame.f_back if frame else None
        if caller and is_loading(caller, name) and not any(map(_has_fallback, stack(caller))):
            return MethodType(self.function, owner)
        raise AttributeError(f"type object {owner.__name__!r} has no attribute {name!r}")


def _has_fallback(line: Line) -> bool:
    """Tells whether the line is in a block that goes on after an AttributeError."""
    for node in () if line.in_framework else line.syntax():
        if isinstance(node, ast.Try):
            caught = [handler.type for handler in node.handlers if not isinstance(handler.body[-1], ast.Raise)]
        elif isinstance(node, ast.With):
            caught = [item.context_expr for item in node.items if "suppress(" in ast.unparse(item.context_expr)]
        else:
            continue
        if node.body[0].lineno <= line.number <= (node.body[-1].end_lineno or 0):
            names = {word for each in caught for word in re.findall(r"\w+", ast.unparse(each) if each else "Exception")}
            is_attempt = len(node.body) <= _LONGEST_ATTEMPT and "_argparse" in ast.unparse(node)
            if "AttributeError" in names or (is_attempt and not names.isdisjoint({"Exception", "BaseException"})):
                return True
    return False


def add_to(trainer_class: type) -> None:
    """Gives a Trainer class those of 1.x's three argparse methods that it lacks."""
    for function in (add_argparse_args, from_argparse_args, parse_argparser):
        if not hasattr(trainer_class, function.__name__):
            setattr(trainer_class, function.__name__, _OnlyWhenWrittenOut(function))
