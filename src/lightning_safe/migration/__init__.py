"""Turns Trainer arguments into modern ones and findings. Nothing here looks at the machine or imports Lightning."""

from lightning_safe.migration.call import SAFE_PREFIX, Call, Context, NewCallback
from lightning_safe.migration.hardware import device_kind, parse_devices
from lightning_safe.migration.rules import resolve, strategy_in, unknown_arguments

__all__ = [
    "SAFE_PREFIX",
    "Call",
    "Context",
    "NewCallback",
    "device_kind",
    "parse_devices",
    "resolve",
    "strategy_in",
    "unknown_arguments",
]
