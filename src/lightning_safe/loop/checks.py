"""Lists the checks that apply to a loop of the program's own. No repair does."""

from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.cuda.errors import GPUErrors
from lightning_safe.cuda.warmup import Warmup
from lightning_safe.distributed.nccl_errors import NCCLErrors
from lightning_safe.distributed.rendezvous import RendezvousCheck
from lightning_safe.distributed.replicas import ReplicaDrift, UnusedParameters
from lightning_safe.distributed.watched_rank import WatchdogCheck
from lightning_safe.errors.causes import ErrorCause, FailedStep, SampleIndices
from lightning_safe.timing.record_run import RecordRun
from lightning_safe.training.eval_mode import EvalMode
from lightning_safe.training.loss_mistakes import LossMistakes
from lightning_safe.training.memory_growth import MemoryGrowth
from lightning_safe.training.nan.loss import Loss
from lightning_safe.training.schedules import Schedules
from lightning_safe.training.stale_gradients import StaleGradients
from lightning_safe.training.untrained_layers import ModelStructure, UntrainedLayers
from lightning_safe.training.weight_changes import WeightChanges

_Classes = tuple[type[BuiltinCheck], ...]
# These last as long as the process group or the process, and the next as long as the models.
OF_JOB: _Classes = (RecordRun, WatchdogCheck)
OF_TRAINING: _Classes = (
    *(Loss, MemoryGrowth, ErrorCause, GPUErrors, UnusedParameters, ModelStructure, UntrainedLayers, WeightChanges),
    *(StaleGradients, Schedules, EvalMode, LossMistakes, ReplicaDrift, FailedStep),
)
OF_FIRST_STAGE = (UntrainedLayers, WeightChanges)
OF_FABRIC: _Classes = (RendezvousCheck, NCCLErrors)
OF_ANY_LOOP: _Classes = (*OF_JOB, *OF_TRAINING, Warmup, SampleIndices)
