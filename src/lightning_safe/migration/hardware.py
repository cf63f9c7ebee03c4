"""Reads which devices a call asks for, from ``devices`` and 1.x's ``gpus``, ``tpu_cores`` and ``num_processes``."""

import re
from collections.abc import MutableSequence
from typing import Any

from lightning_safe.migration.call import SAFE_PREFIX, Call

Devices = int | list[int]

LEGACY = {"gpus": "gpu", "tpu_cores": "tpu", "num_tpu_cores": "tpu", "num_processes": "cpu"}
_KINDS = {"cuda": "gpu", "mps": "gpu", "xla": "tpu"}
_XLA_STRATEGIES = ("xla", "xla_debug", "single_xla")


def device_kind(call: Call) -> str | None:
    """Gives "cpu", "gpu", "tpu" or a third party's name; ``None`` if Lightning is to choose."""
    if isinstance(accelerator := call.chosen("accelerator"), str):
        name = accelerator.removeprefix(SAFE_PREFIX)
        return _KINDS.get(name, name)
    return call.context.object_kind or ("tpu" if _has_xla_strategy(call) else None)


def _has_xla_strategy(call: Call) -> bool:
    if isinstance(strategy := call.chosen("strategy"), str):
        return strategy.lower().removeprefix(SAFE_PREFIX) in _XLA_STRATEGIES
    return any(base.__name__.endswith("XLAStrategy") for base in type(strategy).__mro__)


def translate_hardware(call: Call) -> None:
    """Turns 1.x's device arguments into ``accelerator`` and ``devices``, and checks the result."""
    if _has_xla_strategy(call) and device_kind(call) != "tpu":
        call.refuse_conflict("accelerator", "strategy", "ask for different kinds of device")
    _device_names(call)
    asked = [name for name in LEGACY if name in call.given and not _asks_for_none(call.given[name])]
    if call.given.get("num_processes") == 1 and (len(asked) > 1 or _is_auto(call, "accelerator")):
        asked.remove("num_processes")  # That was its default, beside any other device too.
    if len(asked) > 1:
        call.refuse_conflict(asked[0], asked[1], "ask for different kinds of device")
        return
    for name in asked:
        _legacy_devices(call, name)
    for name in (name for name in LEGACY if name in call.given and name not in asked):
        _no_devices(call, name)
    _cpu_by_default(call)
    _check_devices(call)
    _doubt_the_count(call)


def device_count(call: Call) -> int:
    """Returns the number of devices that Lightning will choose on each node, or 0 where that is not known."""
    devices = call.chosen("devices")
    if devices is None:
        return 1 if device_kind(call) == "cpu" or call.context.interactive else call.context.gpus or 0
    parsed = parse_devices(devices)
    return parsed if isinstance(parsed, int) and parsed >= 0 else len(_indices(call, parsed) or ())


def _is_auto(call: Call, name: str) -> bool:
    """Tells whether the user wrote "auto". 1.x's default was ``None``, which was not the same."""
    return isinstance(value := call.given.get(name), str) and value.lower() == "auto"


def _asks_for_none(value: Any) -> bool:
    return value is None or (isinstance(value, int | MutableSequence | tuple | str) and (not value or value == "[]"))


def parse_devices(value: Any) -> Devices | None:
    """Returns a count (-1 for all) or a list of indices, as Lightning reads them, or ``None`` if it is neither."""
    if isinstance(value, str):
        if re.fullmatch(r"\s*(-1|\d+)\s*", value):
            return int(value)
        is_list = re.fullmatch(r"\s*\[?\s*\d+\s*(,\s*\d+\s*)*,?\s*\]?\s*", value)
        return [int(index) for index in re.findall(r"\d+", value)] if is_list else None
    if isinstance(value, MutableSequence | tuple | range):
        return list(value) if all(type(index) is int and index >= 0 for index in value) else None
    return value if type(value) is int and value >= -1 else None


def _device_names(call: Call) -> None:
    """Translates ``devices="cuda:1"`` and lists of such names or of torch devices."""
    given = call.chosen("devices")
    names = given if isinstance(given, MutableSequence | tuple) else [given]
    matches = [match for name in names if (match := re.fullmatch(r"cuda:(\d+)", str(name)))]
    if not matches or len(matches) < len(names):
        return
    if device_kind(call) not in (None, "gpu"):
        call.refuse_conflict("devices", _chooser(call))
    else:
        accelerator = {} if device_kind(call) else {"accelerator": "gpu"}
        call.translate("devices", **accelerator, devices=[int(match[1]) for match in matches])


def _chooser(call: Call) -> str:
    return "strategy" if call.chosen("accelerator") is None else "accelerator"


def _legacy_devices(call: Call, name: str) -> None:
    wanted, kind, devices = _legacy_value(call, name), device_kind(call), call.chosen("devices")
    if name == "num_processes" and wanted == 1 and (kind not in (None, "cpu") or devices is not None):
        call.drop_default(name)
    elif not wanted:
        _refuse_devices(call, name, wanted)
    elif isinstance(wanted, list) and min(wanted) < 0:
        message = f"{call.quote(name)} names no core, as 1.x numbered them from 1."
        call.refuse("invalid-argument", message, 'pass accelerator="tpu", devices=[0] for the first.')
    elif kind not in (None, LEGACY[name]):
        call.refuse_conflict(name, _chooser(call), "ask for different kinds of device")
    elif devices is not None and _indices(call, parse_devices(devices)) != _indices(call, wanted):
        call.refuse_conflict(name, "devices", "ask for different devices")
    else:
        # Beside "auto", a count of GPUs was only a count, and a machine with none used the CPU.
        stays_auto = name == "gpus" and _is_auto(call, "accelerator") and isinstance(wanted, int) and wanted > 0
        accelerator = {} if kind or stays_auto else {"accelerator": LEGACY[name]}
        call.translate(name, _other_reading(call) if name == "gpus" else "", **accelerator, devices=wanted)


def _legacy_value(call: Call, name: str) -> Devices | None:
    given = call.given[name]
    wanted = parse_devices(given)
    if LEGACY[name] != "tpu":
        return wanted
    if isinstance(given, str) and isinstance(wanted, int) and wanted not in (1, 8):
        wanted = [wanted]  # As text, any other number was a core's.
    return [core - 1 for core in wanted] if isinstance(wanted, list) else wanted


def _other_reading(call: Call) -> str:
    given = call.given.get("gpus")
    if not isinstance(given, str) or not isinstance(number := parse_devices(given), int) or number < 1:
        return ""
    return f"it was a count from Lightning 1.5 on, but up to 1.4 it meant GPU number {number}, or devices=[{number}]"


def _no_devices(call: Call, name: str) -> None:
    if device_kind(call) == LEGACY[name] and call.given[name] is not None:
        call.refuse_conflict(name, _chooser(call))
    elif name == "gpus" and _means_cpu(call):
        call.translate(name, accelerator="cpu")
    else:
        call.drop_default(name)


def _cpu_by_default(call: Call) -> None:
    if call.is_old and call.given.get("accelerator", "auto") is None and _means_cpu(call):
        call.keep_meaning("accelerator", "cpu", "accelerator=None was the CPU")


def _doubt_the_count(call: Call) -> None:
    """Warns where 1.x used fewer devices. Each gets a whole batch, so their number decides what is learned."""
    if (count := device_count(call)) < 2 or device_kind(call) == "tpu":
        return
    if _other_reading(call):
        call.doubt(
            f"{call.quote('gpus')} trains on {count} GPUs, with {count} batches in each step. "
            f"Up to Lightning 1.4 it meant one GPU, number {count}.",
            f"write devices={count} for {count} GPUs, or devices=[{count}] for that one.",
        )
    elif call.is_old and _means_cpu(call) and call.chosen("devices") is None:
        call.doubt(
            f"this call names no device, so it trains on all {count} GPUs, with {count} batches in each step. "
            "Lightning 1.x ran it in one process on the CPU.",
            'pass devices=1 to keep the size of a step, or devices="auto" to use all.',
        )


def _means_cpu(call: Call) -> bool:
    """Tells whether 1.x used the CPU. It took a GPU only when asked, as by "auto" or by a list in ``devices``."""
    devices = parse_devices(call.chosen("devices") or 1)
    is_count = isinstance(devices, int) and devices > 0
    return device_kind(call) is None and is_count and not (_is_auto(call, "accelerator") or _is_auto(call, "devices"))


def _indices(call: Call, devices: Devices | None) -> list[int] | None:
    if isinstance(devices, int):
        return list(range((call.context.gpus or 0) if devices == -1 else devices))
    return devices


def _refuse_devices(call: Call, name: str, parsed: Devices | None) -> None:
    if parsed is None:
        fix = "pass a count such as devices=2, a list of indices such as devices=[0, 1], or -1 for all."
        call.refuse("invalid-argument", f"{call.quote(name)} is neither a count nor a list of indices.", fix)
    else:
        fix = 'pass devices=[0] for the first GPU, or accelerator="cpu", devices=1 for none.'
        call.refuse("ambiguous-argument", f"{call.quote(name)} could mean device number 0, or no device.", fix)


def _check_devices(call: Call) -> None:
    given, kind, visible = call.chosen("devices"), device_kind(call), call.context.gpus
    devices = 1 if given is None else parse_devices(given)
    on_gpus = kind == "gpu" or (kind is None and bool(visible))
    if kind not in (None, "cpu", "gpu", "tpu"):
        return  # Another package's accelerator reads `devices` in its own way.
    if not devices:
        _refuse_devices(call, "devices", devices)
    elif kind == "cpu" and (isinstance(devices, list) or devices < 1):
        message = f"{call.quote('accelerator', 'devices')}: on the CPU, devices is a number of processes."
        call.refuse("invalid-argument", message, 'pass a count such as devices=2, or accelerator="gpu".')
    elif on_gpus and visible == 0:
        message = f"{call.quote(_chooser(call), 'devices')} asks for a GPU, but torch sees none."
        call.refuse("gpu-unavailable", message, 'pass accelerator="auto" to use the CPU when there is no GPU.')
    elif on_gpus and visible and max(_indices(call, devices) or [0]) >= visible:
        last = max(_indices(call, devices) or [0])
        message = f"{call.quote('devices')} needs GPU number {last}, but torch sees {visible}, numbered from 0."
        fix = f"pass devices={visible} or devices={list(range(visible))}, or check CUDA_VISIBLE_DEVICES."
        if other := _other_reading(call):
            message += f" As text, {other}."
        call.refuse("too-many-devices", message, fix)
    elif isinstance(given, range) or (isinstance(given, str) and "[" in given):
        call.translate("devices", devices=devices)
