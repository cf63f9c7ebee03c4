"""Trainer arguments in; arguments and findings out. Nothing here looks at the machine or imports Lightning."""

from lightning_safe.arguments.call import SAFE_PREFIX, Call, Context, NewCallback
from lightning_safe.arguments.hardware import device_kind, parse_devices
from lightning_safe.arguments.resolve import resolve, unknown_arguments

__all__ = [
    "SAFE_PREFIX",
    "Call",
    "Context",
    "NewCallback",
    "device_kind",
    "parse_devices",
    "resolve",
    "unknown_arguments",
]
