"""Has the tests' fresh interpreters import Lightning sooner. Most of a slow test is that import."""

import gc

from lightning_utilities.core.imports import RequirementCache

# torchmetrics imports these if they are installed, as they are here for the examples.
_is_met = RequirementCache.__bool__
RequirementCache.__bool__ = lambda self: (
    not str(self.requirement).startswith(("transformers", "scipy")) and _is_met(self)
)
# A full collection reads every object of torch, and the import alone would start a dozen.
gc.set_threshold(*gc.get_threshold()[:2], 1000)
