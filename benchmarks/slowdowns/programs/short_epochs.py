"""Each worker has to connect to a database, and the epochs are short.

Kind: workers restart each epoch
Phase: input
Setting: persistent_workers
"""

import time

from common import Classifier, fit, loader


def connect(worker):
    time.sleep(0.3)


fit(Classifier(), loader(12, num_workers=2, worker_init_fn=connect), max_epochs=12)
