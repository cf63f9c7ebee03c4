"""Numbers that can be trusted: exact metrics and predictions on several ranks, and mistakes in using metrics."""

import lightning_safe.host  # noqa: F401  (it imports Lightning, which has to come first)
