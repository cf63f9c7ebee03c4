"""The names given as ``accelerator``, ``strategy`` and ``precision``."""

import re
from collections.abc import Collection

from lightning_safe.arguments.call import SAFE_PREFIX, Call
from lightning_safe.findings import did_you_mean, listed

_RENAMED_STRATEGIES = {"tpu_spawn": "xla", "tpu_spawn_debug": "xla_debug", "single_tpu": "single_xla"}
_RENAMED_STRATEGIES |= {"fsdp_native": "fsdp", "fsdp_native_full_shard_offload": "fsdp_cpu_offload"}
_USE_DDP = 'pass strategy="ddp". Each process then gets a whole batch, so divide batch_size by the number of devices'
_REMOVED_STRATEGIES = {
    "dp": f"{_USE_DDP} to keep the same global batch.",
    "ddp2": f"{_USE_DDP} on a node to keep the same global batch.",
    **dict.fromkeys(("horovod", "bagua", "hivemind"), 'pass strategy="ddp".'),
    **dict.fromkeys(
        ("ddp_sharded", "ddp_sharded_spawn", "ddp_fully_sharded", "colossalai"),
        'pass strategy="fsdp" to shard the model, or strategy="ddp" not to.',
    ),
}
_PRECISIONS = ("32-true", "64-true", "16-mixed", "16-true", "bf16-mixed", "bf16-true", "32", "64", "16", "bf16")
_PRECISIONS_OF_PLUGINS = ("transformer-engine", "transformer-engine-float16")
_PRECISION_SYNONYMS = {"fp": "", "float": "", "bfloat": "bf", "half": "16", "double": "64", "_": "-"}


def translate_names(call: Call) -> None:
    for name in ("accelerator", "strategy", "devices"):
        if call.given.get(name, "auto") is None:
            call.translate(name, **{name: "auto"})
    _distributed_backend(call)
    _accelerator(call)
    _strategy(call)
    _precision(call)


def _is_strategy(call: Call, name: str) -> bool:
    return name in {*call.context.strategies, *_RENAMED_STRATEGIES, *_REMOVED_STRATEGIES, "ddp_cpu"}


def _distributed_backend(call: Call) -> None:
    if call.given.get("distributed_backend") is not None:
        _move_to_strategy(call, "distributed_backend", str(call.given["distributed_backend"]).lower())
    elif "distributed_backend" in call.given:
        call.translate("distributed_backend")


def _move_to_strategy(call: Call, old: str, name: str) -> None:
    strategy = call.chosen("strategy")
    modern = {"accelerator": "cpu"} if name == "ddp_cpu" else {}
    name = "ddp_spawn" if name == "ddp_cpu" else name
    if strategy is None:
        call.translate(old, **modern, strategy=name)
    elif _same_strategy(strategy, name):
        call.translate(old, f"{call.quote('strategy')} already says so", **modern)
    else:
        call.refuse_conflict(old, "strategy", "both choose the strategy")
        call.arguments.pop(old)


def _same_strategy(strategy: object, name: str) -> bool:
    if isinstance(strategy, str):
        return strategy.lower().removeprefix(SAFE_PREFIX) == name.removeprefix(SAFE_PREFIX)
    return name == "ddp" and any(base.__name__ == "DDPStrategy" for base in type(strategy).__mro__)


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
    elif _is_strategy(call, name):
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
    elif stock in _REMOVED_STRATEGIES:
        message = f"{call.quote('strategy')} asks for a strategy that Lightning 2 no longer has."
        call.refuse("removed-argument", message, _REMOVED_STRATEGIES[stock])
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
