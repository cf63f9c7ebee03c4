"""The whole validation set is run after every five steps.

Kind: validating too often
Phase: loop
Setting: val_check_interval
"""

from common import Validated, fit, loader

fit(Validated(), loader(200), loader(60), val_check_interval=5)
