from lightning_safe.repairs.base import Repair
from lightning_safe.repairs.even_epochs import EvenEpochs
from lightning_safe.repairs.metric_order import MetricOrder
from lightning_safe.repairs.move_objects import MoveObjects

REPAIRS: tuple[type[Repair], ...] = (MoveObjects, EvenEpochs, MetricOrder)
