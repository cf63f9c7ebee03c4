"""The released classes, at the paths by which pickles and LightningCLI files name them."""

import lightning_safe.host  # noqa: F401  (it imports Lightning, which has to come first)
