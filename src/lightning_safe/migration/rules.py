"""Runs every rule over a call, and holds those for the names of its accelerator, strategy and precision."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from lightning_safe.core.usercode import inherits, items_of
from lightning_safe.findings import Finding, did_you_mean, listed
from lightning_safe.migration import hardware, removed
from lightning_safe.migration.call import SAFE_PREFIX, Call, Context
from lightning_safe.migration.changes import find
from lightning_safe.migration.hardware import device_count, device_kind

REMOVED_ARGUMENTS = frozenset({*removed.RULES, *hardware.LEGACY, "distributed_backend"})
_XLA_PRECISIONS = ("32-true", "32", "bf16-true")
_DDP = ("ddp", "ddp_spawn", "ddp_fork", "ddp_notebook")
_RENAMED_STRATEGIES = {"tpu_spawn": "xla", "tpu_spawn_debug": "xla_debug", "single_tpu": "single_xla"}
_RENAMED_STRATEGIES |= {"fsdp_native": "fsdp", "fsdp_native_full_shard_offload": "fsdp_cpu_offload"}
_PRECISIONS = ("32-true", "64-true", "16-mixed", "16-true", "bf16-mixed", "bf16-true", "32", "64", "16", "bf16")
_PRECISIONS_OF_PLUGINS = ("transformer-engine", "transformer-engine-float16")
_PRECISION_SYNONYMS = {"fp": "", "float": "", "bfloat": "bf", "half": "16", "double": "64", "_": "-"}


def resolve(arguments: Mapping[str, Any], context: Context) -> Call:
    """Translates what has one meaning, and lists in ``problems`` all that has none or several."""
    call = Call(arguments, context)
    modern = [name for name in arguments if name not in (hardware.LEGACY if context.is_fabric else REMOVED_ARGUMENTS)]
    call.problems += unknown_arguments(context.caller, modern, context.parameters, context.where)
    call.is_old = len(modern) < len(arguments)
    _move_from_other_arguments(call)
    _translate_names(call)
    hardware.translate_hardware(call)
    if not context.is_fabric:
        removed.translate_removed(call)
        _find_unused_parameters(call)
    if device_kind(call) == "tpu" and str(call.chosen("precision") or "32") not in _XLA_PRECISIONS:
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


def _move_from_other_arguments(call: Call) -> None:
    """Moves a strategy that was given as ``plugins`` or ``accelerator`` to ``strategy``."""
    for name in ("plugins", "accelerator"):
        parts = items_of(call.given.get(name))
        strategies = [
            part
            for part in parts
            if inherits(part, "Strategy") or (name == "plugins" and _is_strategy_name(call, part))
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


def _find_unused_parameters(call: Call) -> None:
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


def _translate_names(call: Call) -> None:
    for name in ("accelerator", "strategy", "devices"):
        if call.arguments.get(name, "auto") is None:
            call.drop_default(name, "auto")
            call.has_old_value = True
    _distributed_backend(call)
    _accelerator(call)
    _strategy(call)
    _precision(call)


def _is_strategy_name(call: Call, name: object) -> bool:
    """Tells whether any version of Lightning had a strategy of this name."""
    if not isinstance(name, str):
        return False
    return name in {*call.context.strategies, *_RENAMED_STRATEGIES, "ddp_cpu"} or bool(_removed_strategy(name))


def _removed_strategy(name: str) -> str:
    """Returns the advice for a removed strategy, and an empty string for any other name."""
    change = find("values", "Trainer.strategy", name.removesuffix("_find_unused_parameters_false"))
    return change.fix if change else ""


def _distributed_backend(call: Call) -> None:
    if call.given.get("distributed_backend") is not None:
        _move_to_strategy(call, "distributed_backend", str(call.given["distributed_backend"]).lower())
    elif "distributed_backend" in call.given:
        call.drop_default("distributed_backend")


def _move_to_strategy(call: Call, old: str, name: str) -> None:
    call.is_old = True
    strategy = call.chosen("strategy")
    if name == "ddp_cpu" and old != "accelerator" and call.chosen("accelerator") not in (None, "cpu", "safe_cpu"):
        call.refuse_conflict(old, "accelerator", "ask for different kinds of device")
    modern = {"accelerator": "cpu"} if name == "ddp_cpu" else {}
    if name == "ddp_cpu":  # It spawned, which Lightning 2 cannot do in a notebook or from a script with no guard.
        name = "ddp_notebook" if call.context.interactive else "ddp" if call.context.unguarded else "ddp_spawn"
    if strategy is None or old == "strategy":
        call.translate(old, **modern, strategy=name)
    elif _same_strategy(strategy, name) or (call.origin("strategy") == "plugins" and name.startswith("ddp")):
        call.translate(old, f"{call.quote('strategy')} chooses the strategy", **modern)
    else:
        call.refuse_conflict(old, "strategy", "both choose the strategy")
        call.arguments.pop(old)


def _same_strategy(strategy: object, name: str) -> bool:
    if isinstance(strategy, str):
        return strategy.lower().removeprefix(SAFE_PREFIX) == name.removeprefix(SAFE_PREFIX)
    return name == "ddp" and inherits(strategy, "DDPStrategy")


def _accelerator(call: Call) -> None:
    given = call.arguments.get("accelerator")
    if not isinstance(given, str) and type(given).__name__ != "device":
        return
    known = {*call.context.accelerators, "auto", "gpu"}
    name = str(given).strip().lower()
    indexed = re.fullmatch(r"((?:safe_)?(?:cuda|gpu)):(\d+)", name)
    if given in known:
        return
    if name in known or name == "xla":
        call.translate("accelerator", accelerator="tpu" if name == "xla" else name)
    elif indexed and call.chosen("devices") in (None, 1, [int(indexed[2])]):
        call.translate("accelerator", accelerator=indexed[1], devices=[int(indexed[2])])
    elif indexed:
        call.refuse_conflict("accelerator", "devices", "both choose the GPU")
    elif _is_strategy_name(call, name):
        _move_to_strategy(call, "accelerator", name)
    else:
        _refuse_unknown(call, "accelerator", name, known)


def _strategy(call: Call) -> None:
    given = call.chosen("strategy")
    # Lightning itself ignores the case of a strategy name.
    if not isinstance(given, str) or (name := given.lower()) in {*call.context.strategies, "auto"}:
        return
    stock = name.removeprefix(SAFE_PREFIX)
    if stock in _RENAMED_STRATEGIES:
        call.translate("strategy", strategy=name.removesuffix(stock) + _RENAMED_STRATEGIES[stock])
    elif name == "ddp_cpu":
        _move_to_strategy(call, "strategy", name)
    elif fix := _removed_strategy(stock):
        message = f"{call.quote('strategy')} asks for a strategy that Lightning 2 no longer has."
        call.refuse("removed-argument", message, fix)
    elif name in {*call.context.accelerators, "gpu"}:
        fix = f'pass accelerator="{name}", and leave strategy out or choose one such as "ddp".'
        call.refuse("invalid-argument", f"{call.quote('strategy')} names an accelerator, not a strategy.", fix)
    else:
        _refuse_unknown(call, "strategy", name, call.context.strategies)


def _precision(call: Call) -> None:
    given = call.arguments.get("precision")
    if given is None or str(given) in _PRECISIONS + _PRECISIONS_OF_PLUGINS:
        return
    spelt = str(given).strip().lower().removeprefix("torch.")
    name = re.sub(
        "|".join(_PRECISION_SYNONYMS), lambda match: _PRECISION_SYNONYMS[match[0]], "32" if spelt == "float" else spelt
    )
    if name in ("16", "bf16"):
        fix = f'pass precision="{name}-mixed" (float32 weights, the usual choice) or precision="{name}-true".'
        call.refuse("ambiguous-argument", f"{call.quote('precision')} could mean mixed or true half precision.", fix)
    elif name in _PRECISIONS:
        call.translate("precision", precision=name if "-" in name else f"{name}-true")
    else:
        _refuse_unknown(call, "precision", spelt, [choice for choice in _PRECISIONS if "-" in choice])


def _refuse_unknown(call: Call, argument: str, name: str, choices: Collection[str]) -> None:
    shortest = sorted((choice for choice in choices if not choice.startswith(SAFE_PREFIX)), key=lambda c: (len(c), c))
    fix = did_you_mean(name, choices) or f"choose from {listed(shortest)}."
    call.refuse("unknown-argument", f"{call.quote(argument)} is not a known {argument}.", fix)
