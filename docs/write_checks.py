"""Writes the tables of checks.md from the lists of checks and repairs, by asking each where it applies."""

import inspect
import re
from pathlib import Path
from types import SimpleNamespace

import torch

from lightning_safe.loop.checks import OF_ANY_LOOP, OF_FABRIC
from lightning_safe.plugins.builtin import CHECKS, REPAIRS

PAGE = Path(__file__).with_name("checks.md")
_ONE = {"world_size": 1, "layout": "single", "group": None, "wraps_whole_model": False, "splits_data": False}
_DDP = {"world_size": 2, "layout": "replicated", "group": object(), "wraps_whole_model": True, "splits_data": True}
# The facts that the host reads from each. tests/plugins/test_strategies.py compares these with real runs.
STRATEGIES = {
    "One device": _ONE,
    "DDP": _DDP,
    "Own `configure_ddp`": _DDP | {"wraps_whole_model": False},
    "FSDP, ModelParallel": _DDP | {"layout": "sharded", "wraps_whole_model": False},
    "XLA": _DDP | {"group": None, "wraps_whole_model": False},
}
_PLAIN = {check.name for check in OF_ANY_LOOP}
LOOPS = {"Plain loop": _PLAIN, "Fabric": _PLAIN | {check.name for check in OF_FABRIC} | {"move-objects", "atomic-save"}}


def applies(check, strategy, device, stage="fit"):
    common = {
        "is_smoke_test": False,
        "saves_checkpoints": True,
        "stage": stage,
        "device": torch.device(device),
        "rank": 0,
        "wants_warmup": True,
        "reduces_in_group": True,
    }
    common["clears_gradients_itself"] = True
    common["makes_group"] = STRATEGIES[strategy]["group"] is not None
    return check.applies(SimpleNamespace(**common, **STRATEGIES[strategy]))


def cell(check, strategy):
    device = "xla" if strategy == "XLA" else "cpu"
    if not applies(check, strategy, device):
        return "GPU" if device == "cpu" and applies(check, strategy, "cuda") else ""
    return "yes" if not check.fit_only and applies(check, strategy, device, "test") else "fit"


def cell_of_loop(check, loop):
    if check.name not in LOOPS[loop]:
        return ""
    alone, together = cell(check, "One device"), cell(check, "DDP")
    return "GPU" if together == "GPU" else "yes" if alone else "ranks"


def table(classes):
    rows = [["`disable=`", "What it does", *STRATEGIES, *LOOPS], ["---"] * (2 + len(STRATEGIES) + len(LOOPS))]
    for check in classes:
        summary = " ".join(inspect.getdoc(check).split())
        cells = [cell(check, strategy) for strategy in STRATEGIES] + [cell_of_loop(check, loop) for loop in LOOPS]
        rows.append([f"`{check.name}`", summary, *cells])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def page():
    tables = iter([table(REPAIRS), table(CHECKS)])
    generated = r"(<!-- Written by docs/write_checks.py. -->\n\n)(\|.*\n)*"
    return re.sub(generated, lambda match: match[1] + next(tables), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
