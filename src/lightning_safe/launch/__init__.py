"""Starts ranks: as scripts, by forking, as spawned processes, and in torch-xla's pool."""

import lightning_safe.host  # noqa: F401  (it imports Lightning, which has to come first)
