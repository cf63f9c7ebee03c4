"""Where 1.x took a strategy from, and what its DDP did by default."""

from collections.abc import Mapping
from typing import Any

from lightning_safe.migration.call import Call, inherits, items_of
from lightning_safe.migration.hardware import device_count, device_kind
from lightning_safe.migration.names import is_strategy_name

_DDP = ("ddp", "ddp_spawn", "ddp_fork", "ddp_notebook")


def strategy_in(arguments: Mapping[str, Any]) -> Any:
    """The strategy of a call, as a name or an object, also where it is an object in one of 1.x's places."""
    places = [arguments.get("strategy"), arguments.get("accelerator"), *items_of(arguments.get("plugins"))]
    return next((part for part in places if inherits(part, "Strategy")), places[0])


def move_from_other_arguments(call: Call) -> None:
    for name in ("plugins", "accelerator"):
        parts = items_of(call.given.get(name))
        strategies = [
            part for part in parts if inherits(part, "Strategy") or (name == "plugins" and is_strategy_name(call, part))
        ]
        if not strategies:
            continue
        call.is_old = True
        if len(strategies) > 1:
            call.refuse("conflicting-arguments", f"{call.quote(name)} holds several strategies.", "keep one of them.")
        elif call.chosen("strategy") is not None:
            call.refuse_conflict(name, "strategy", "both choose the strategy")
        else:
            others = [part for part in parts if part is not strategies[0]]
            call.translate(name, "", **({name: others} if others else {}), strategy=strategies[0])


def find_unused_parameters(call: Call) -> None:
    """1.x's DDP did so by default, and without it a model that leaves a parameter out fails in its second step."""
    name, kind = call.chosen("strategy"), device_kind(call)
    if not call.is_old or call.problems or kind not in (None, "cpu", "gpu"):
        return
    # Where Lightning is to choose the device and the GPUs were not counted, it may choose a TPU.
    is_known = kind is not None or (call.context.gpus is not None and "accelerator" in call.given)
    if name is None and is_known and (device_count(call) > 1 or call.arguments.get("num_nodes", 1) != 1):
        name = "ddp_notebook" if call.context.interactive else "ddp"
    if isinstance(name, str) and name.lower() in _DDP:
        note = (
            f'1.x found unused parameters by default. "{name}" is faster if the model has none,'
            " and is used instead if it has activation checkpointing"
        )
        call.finds_unused_parameters = True
        call.keep_meaning("strategy", f"{name.lower()}_find_unused_parameters_true", note)
