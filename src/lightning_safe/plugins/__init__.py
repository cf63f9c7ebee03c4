"""The only code that imports Lightning: thin classes, launchers, the registry names and the Trainer wrapper."""

# First, because importing it installs these modules, and none of them may be half loaded by then.
import pytorch_lightning  # noqa: F401
