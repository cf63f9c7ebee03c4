"""What differs between the versions of Lightning that we support."""

from lightning_utilities.core.imports import RequirementCache

BROADCASTS_EVERY_STEP = RequirementCache("pytorch-lightning>=2.5.2")
