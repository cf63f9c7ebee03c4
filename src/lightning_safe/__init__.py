"""Drop-in PyTorch Lightning plugins: a run works, or stops within seconds with its cause, your line and the fix.

Importing this package imports neither torch nor Lightning, so that the command line starts at once. The registry names
and the wrapper round ``Trainer.__init__`` are installed as soon as Lightning is imported, before or after us.
"""

import os
from importlib import import_module

from lightning_safe.core.import_hook import when_imported

__version__ = "0.1.0"
__all__ = [
    "ArgumentError",
    "Check",
    "Failure",
    "Finding",
    "LightningSafeError",
    "LightningSafeWarning",
    "Position",
    "Run",
    "SafeCUDAAccelerator",
    "SafeDDPStrategy",
    "SafeTrainer",
    "SafeXLAAccelerator",
    "SafeXLAStrategy",
    "move_to_device",
    "predict",
    "report",
    "watch",
]

# Under `lightning-safe run` every process imports this file, so each name is loaded when it is first used.
_HOMES = {
    **dict.fromkeys(["Check", "Position", "Run"], "check"),
    **dict.fromkeys(["ArgumentError", "Finding", "LightningSafeError", "LightningSafeWarning"], "findings"),
    "Failure": "errors.failure",
    "SafeCUDAAccelerator": "plugins.accelerators",
    "SafeXLAAccelerator": "plugins.accelerators",
    "SafeDDPStrategy": "plugins.ddp",
    "SafeXLAStrategy": "plugins.xla",
    "SafeTrainer": "plugins.trainer",
    "move_to_device": "batches",
    "predict": "evaluation.predict",
    "report": "plugins.guard",
    "watch": "watching",
}

TYPE_CHECKING = False  # Importing `typing` takes longer than all the rest.
if TYPE_CHECKING:
    from lightning_safe.batches import move_to_device
    from lightning_safe.check import Check, Position, Run
    from lightning_safe.errors.failure import Failure
    from lightning_safe.evaluation.predict import predict
    from lightning_safe.findings import ArgumentError, Finding, LightningSafeError, LightningSafeWarning
    from lightning_safe.plugins.accelerators import SafeCUDAAccelerator, SafeXLAAccelerator
    from lightning_safe.plugins.ddp import SafeDDPStrategy
    from lightning_safe.plugins.guard import report
    from lightning_safe.plugins.trainer import SafeTrainer
    from lightning_safe.plugins.xla import SafeXLAStrategy
    from lightning_safe.watching import watch
else:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _install(namespace: str) -> None:
    import_module(f"{__name__}.plugins.install").install(namespace)


def _after_torch(_: str) -> None:
    import_module(f"{__name__}.cuda.initialisation").watch()
    if os.environ.get("LIGHTNING_SAFE_ALL") == "1":
        import_module(f"{__name__}.loop.internals").start_in_main_thread()


when_imported("torch", _after_torch)
for _package in ("lightning_fabric", "lightning.fabric"):
    when_imported(_package, lambda package: import_module(f"{__name__}.fabric").install(package))
when_imported("pytorch_lightning", _install)
when_imported("lightning.pytorch", _install)
