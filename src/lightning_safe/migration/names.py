"""Checks and translates the names given as ``accelerator``, ``strategy`` and ``precision``."""

import re
from collections.abc import Collection

from lightning_safe.core.objects import inherits
from lightning_safe.findings import did_you_mean, listed
from lightning_safe.migration.call import SAFE_PREFIX, Call
from lightning_safe.migration.changes import find

_RENAMED_STRATEGIES = {"tpu_spawn": "xla", "tpu_spawn_debug": "xla_debug", "single_tpu": "single_xla"}
_RENAMED_STRATEGIES |= {"fsdp_native": "fsdp", "fsdp_native_full_shard_offload": "fsdp_cpu_offload"}
_PRECISIONS = ("32-true", "64-true", "16-mixed", "16-true", "bf16-mixed", "bf16-true", "32", "64", "16", "bf16")
_PRECISIONS_OF_PLUGINS = ("transformer-engine", "transformer-engine-float16")
_PRECISION_SYNONYMS = {"fp": "", "float": "", "bfloat": "bf", "half": "16", "double": "64", "_": "-"}


def translate_names(call: Call) -> None:
    for name in ("accelerator", "strategy", "devices"):
        if call.arguments.get(name, "auto") is None:
            call.drop_default(name, "auto")
            call.has_old_value = True
    _distributed_backend(call)
    _accelerator(call)
    _strategy(call)
    _precision(call)


def is_strategy_name(call: Call, name: object) -> bool:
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
    elif is_strategy_name(call, name):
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
