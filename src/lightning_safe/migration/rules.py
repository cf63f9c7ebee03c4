"""Runs every rule over a call, so that all of its problems are reported together."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from lightning_safe.core.objects import inherits, items_of
from lightning_safe.findings import Finding, did_you_mean, listed
from lightning_safe.migration import hardware, removed
from lightning_safe.migration.call import Call, Context
from lightning_safe.migration.hardware import device_count, device_kind
from lightning_safe.migration.names import is_strategy_name, translate_names

REMOVED_ARGUMENTS = frozenset({*removed.RULES, *hardware.LEGACY, "distributed_backend"})
_XLA_PRECISIONS = ("32-true", "32", "bf16-true")
_DDP = ("ddp", "ddp_spawn", "ddp_fork", "ddp_notebook")


def resolve(arguments: Mapping[str, Any], context: Context) -> Call:
    """Translates what has one meaning, and lists in ``problems`` what has none or several."""
    call = Call(arguments, context)
    modern = [name for name in arguments if name not in REMOVED_ARGUMENTS]
    call.problems += unknown_arguments(context.caller, modern, context.parameters, context.where)
    call.is_old = len(modern) < len(arguments)
    move_from_other_arguments(call)
    translate_names(call)
    hardware.translate_hardware(call)
    removed.translate_removed(call)
    find_unused_parameters(call)
    if hardware.device_kind(call) == "tpu" and str(call.chosen("precision") or "32") not in _XLA_PRECISIONS:
        call.refuse(
            "xla-precision",
            f"{call.quote('precision')} does not work on XLA: Lightning refuses it, or silently trains in float32.",
            'pass precision="bf16-true" or precision="32-true".',
        )
    return call


def unknown_arguments(caller: str, names: Iterable[str], known: Collection[str], where: str = "") -> list[Finding]:
    """Returns a finding for each name that is not known, with the nearest that is."""
    return [
        Finding(
            "unknown-argument",
            f"{caller} has no argument {name}.",
            where=where,
            fix=did_you_mean(name, known) or f"remove it. The arguments include {listed(list(known))}.",
        )
        for name in names
        if name not in known
    ]


def strategy_in(arguments: Mapping[str, Any]) -> Any:
    """Returns the strategy of a call, as a name or an object, also where it is an object in one of 1.x's places."""
    places = [arguments.get("strategy"), arguments.get("accelerator"), *items_of(arguments.get("plugins"))]
    return next((part for part in places if inherits(part, "Strategy")), places[0])


def move_from_other_arguments(call: Call) -> None:
    """Moves a strategy that was given as ``plugins`` or ``accelerator`` to ``strategy``."""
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
    """Has DDP find unused parameters, as in 1.x. Otherwise a model that leaves one out fails in its second step."""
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
