"""Saving, keeping and loading checkpoints, saving on a signal, and resuming exactly."""

import lightning_safe.host  # noqa: F401  (it imports Lightning, which has to come first)
