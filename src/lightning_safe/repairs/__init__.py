"""What changes a run where stock Lightning would fail or be wrong, one repair to a file."""

import lightning_safe.host  # noqa: F401  (it imports Lightning, which has to come first)
