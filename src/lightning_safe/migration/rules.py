"""Runs every rule over a call, so that all of its problems are reported together."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from lightning_safe.findings import Finding, did_you_mean, listed
from lightning_safe.migration import hardware, removed, strategies
from lightning_safe.migration.call import Call, Context
from lightning_safe.migration.names import translate_names

REMOVED_ARGUMENTS = frozenset({*removed.RULES, *hardware.LEGACY, "distributed_backend"})
_XLA_PRECISIONS = ("32-true", "32", "bf16-true")


def resolve(arguments: Mapping[str, Any], context: Context) -> Call:
    """Translates what has one meaning, and lists in ``problems`` what has none or several."""
    call = Call(arguments, context)
    modern = [name for name in arguments if name not in REMOVED_ARGUMENTS]
    call.problems += unknown_arguments(context.caller, modern, context.parameters, context.where)
    call.is_old = len(modern) < len(arguments)
    strategies.move_from_other_arguments(call)
    translate_names(call)
    hardware.translate_hardware(call)
    removed.translate_removed(call)
    strategies.find_unused_parameters(call)
    if hardware.device_kind(call) == "tpu" and str(call.chosen("precision") or "32") not in _XLA_PRECISIONS:
        call.refuse(
            "xla-precision",
            f"{call.quote('precision')} does not work on XLA: Lightning refuses it, or silently trains in float32.",
            'pass precision="bf16-true" or precision="32-true".',
        )
    return call


def unknown_arguments(caller: str, names: Iterable[str], known: Collection[str], where: str = "") -> list[Finding]:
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
