"""The tables of kinds, in the order in which they are drawn and applied."""

from tests.generated.kinds.callbacks import CALLBACKS
from tests.generated.kinds.flags import FLAGS
from tests.generated.kinds.hooks import HOOKS
from tests.generated.kinds.loaders import DATASETS, LOADERS, SOURCES
from tests.generated.kinds.metrics import METRICS, VALIDATIONS
from tests.generated.kinds.models import MODELS, SCHEDULES
from tests.generated.kinds.samplers import SAMPLERS
from tests.generated.kinds.stops import STOPS

TABLES = [LOADERS, SAMPLERS, DATASETS, SOURCES, VALIDATIONS, FLAGS, MODELS, METRICS, SCHEDULES, HOOKS, CALLBACKS, STOPS]
KINDS = {kind.name: kind for table in TABLES for kind in table.kinds}
