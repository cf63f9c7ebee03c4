"""Which devices a call asks for: ``devices``, and the 1.x arguments ``gpus``, ``tpu_cores`` and ``num_processes``."""

import re
from collections.abc import MutableSequence
from typing import Any

from lightning_safe.arguments.call import SAFE_PREFIX, Call

Devices = int | list[int]

LEGACY = {"gpus": "gpu", "tpu_cores": "tpu", "num_processes": "cpu"}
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
    if _has_xla_strategy(call) and device_kind(call) != "tpu":
        call.refuse_conflict("accelerator", "strategy", "ask for different kinds of device")
    _device_names(call)
    asked = [name for name in LEGACY if name in call.given and not _asks_for_none(call.given[name])]
    if len(asked) > 1 and call.given.get("num_processes") == 1:  # That was its default beside any other device.
        asked.remove("num_processes")
    if len(asked) > 1:
        call.refuse_conflict(asked[0], asked[1], "ask for different kinds of device")
        return
    for name in asked:
        _legacy_devices(call, name)
    for name in (name for name in LEGACY if name in call.given and name not in asked):
        _no_devices(call, name)
    _check_devices(call)


def _asks_for_none(value: Any) -> bool:
    return value is None or (isinstance(value, int | list | tuple | str) and not value)


def parse_devices(value: Any) -> Devices | None:
    """A count (-1 for all) or a list of indices, as Lightning reads them; ``None`` if it is neither."""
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
    wanted, kind, devices = parse_devices(call.given[name]), device_kind(call), call.chosen("devices")
    if name == "num_processes" and wanted == 1 and (kind not in (None, "cpu") or devices is not None):
        call.translate(name)
    elif not wanted:
        _refuse_devices(call, name, wanted)
    elif kind not in (None, LEGACY[name]):
        call.refuse_conflict(name, _chooser(call), "ask for different kinds of device")
    elif devices is not None and _indices(call, parse_devices(devices)) != _indices(call, wanted):
        call.refuse_conflict(name, "devices", "ask for different devices")
    else:
        # In 1.x, TPU cores were numbered from 1.
        modern = [core - 1 for core in wanted] if name == "tpu_cores" and isinstance(wanted, list) else wanted
        accelerator = {} if kind else {"accelerator": LEGACY[name]}
        call.translate(name, "", **accelerator, devices=modern)


def _no_devices(call: Call, name: str) -> None:
    """``gpus=0`` and ``gpus=None`` meant the CPU, where Lightning 2 would take a GPU."""
    kind = device_kind(call)
    if kind == LEGACY[name] and call.given[name] is not None:
        call.refuse_conflict(name, _chooser(call))
    elif name == "gpus" and kind is None:
        call.translate(name, accelerator="cpu")
    else:
        call.translate(name)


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
        call.refuse("too-many-devices", message, fix)
    elif isinstance(given, range) or (isinstance(given, str) and "[" in given):
        call.translate("devices", devices=devices)
