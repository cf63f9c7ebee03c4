"""Runs a program once, in the process that a server has forked for it."""

import copy
import sys
import traceback
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytorch_lightning as pl
from pytorch_lightning.utilities.exceptions import SIGTERMException

from tests.generated import journal
from tests.generated.script import Script


@dataclass
class Rank:
    """What one rank has done. `ending` is None if `fit` returned."""

    ending: str | None
    steps: list[journal.Step]
    calls: dict[str, Counter]
    weights: dict[str, list]
    finite: bool
    metrics: dict[str, float]
    global_step: int
    schedule_steps: int


def run(program, safe, interruption=None, resuming=False, failure=None):
    pl.seed_everything(program.seed, workers=True, verbose=False)
    script = Script(interruption, resuming)
    for kind in program.kinds:
        kind.apply(script)
    if failure:
        failure.apply(script)
    trainer, model = script.build(_trainer_class(safe))
    ending = _fit(script, trainer, model)
    assert safe or "lightning_safe" not in sys.modules, "the stock run has imported us"
    calls = copy.deepcopy(journal.calls)
    state = model.state_dict()
    return Rank(
        ending,
        journal.steps,
        calls,
        weights={name: tensor.flatten().tolist() for name, tensor in state.items()},
        finite=all(tensor.isfinite().all() for tensor in state.values()),
        metrics={name: value.item() for name, value in trainer.callback_metrics.items()},
        global_step=trainer.global_step,
        schedule_steps=sum(config.scheduler.last_epoch for config in trainer.lr_scheduler_configs),
    )


def _trainer_class(safe):
    if not safe:
        return pl.Trainer
    from lightning_safe import SafeTrainer

    return SafeTrainer


def _fit(script, trainer, model):
    try:
        script.fit(trainer, model)
    except SIGTERMException as stop:
        print(*getattr(stop, "__notes__", ()), sep="\n")
        return f"SIGTERMException({stop.code})"
    except Exception as error:
        traceback.print_exception(error)
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"{type(error).__name__} at {Path(place.filename).name}:{place.lineno}: {error}"
    return None
