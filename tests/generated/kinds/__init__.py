"""The tables of kinds, in the order in which they are drawn and applied."""

from tests.generated.kinds.callbacks import CALLBACKS
from tests.generated.kinds.flags import FLAGS
from tests.generated.kinds.hooks import HOOKS
from tests.generated.kinds.loaders import DATASETS, LOADERS, SOURCES
from tests.generated.kinds.loops import DRIVERS, HABITS, LOOP_SCHEDULES, OPTIMIZERS, STEPS
from tests.generated.kinds.metrics import METRICS, VALIDATIONS
from tests.generated.kinds.models import MODELS, SCHEDULES
from tests.generated.kinds.samplers import SAMPLERS
from tests.generated.kinds.stops import STOPS
from tests.generated.kinds.table import Table

TABLES = [LOADERS, SAMPLERS, DATASETS, SOURCES, VALIDATIONS, FLAGS, MODELS, METRICS, SCHEDULES, HOOKS, CALLBACKS, STOPS]
KINDS = {kind.name: kind for table in TABLES for kind in table.kinds}

# These two loaders are read by a LightningModule.
_OWN_LOADERS = Table(kinds=[kind for kind in LOADERS.kinds if kind.name not in ("two-loaders", "list-of-loaders")])
LOOP_TABLES = [_OWN_LOADERS, SAMPLERS, DATASETS, OPTIMIZERS, STEPS, LOOP_SCHEDULES, HABITS, DRIVERS]
LOOP_KINDS = {kind.name: kind for table in LOOP_TABLES for kind in table.kinds}
