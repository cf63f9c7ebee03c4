"""Trains projects from PyPI on small random data, on stock Lightning and under `lightning-safe run`, and compares them.

pip install chemprop lightly pytorch-forecasting pytorch-tabular scvi-tools
python benchmarks/real_projects.py [NAME ...]
"""

import hashlib
import os
import re
import subprocess
import sys
import tempfile

EPOCHS = 3


def time_series(series, length):
    import numpy as np
    import pandas as pd
    from pytorch_forecasting import TimeSeriesDataSet

    rows = [(str(g), t, np.sin(t / 3 + g) + np.random.rand()) for g in range(series) for t in range(length)]
    return TimeSeriesDataSet(
        pd.DataFrame(rows, columns=["series", "time", "value"]),
        time_idx="time",
        target="value",
        group_ids=["series"],
        max_encoder_length=8,
        max_prediction_length=3,
        static_categoricals=["series"],
        time_varying_known_reals=["time"],
        time_varying_unknown_reals=["value"],
    )


def forecasting():
    import lightning.pytorch as pl
    from pytorch_forecasting import TemporalFusionTransformer

    data = time_series(series=4, length=60)
    model = TemporalFusionTransformer.from_dataset(data, hidden_size=8)
    loaders = (data.to_dataloader(train=train, batch_size=16) for train in (True, False))
    pl.Trainer(max_epochs=EPOCHS, gradient_clip_val=0.1).fit(model, *loaders)
    return model


def scvi():
    import scvi

    scvi.settings.seed = 0
    data = scvi.data.synthetic_iid()
    # TOTALVI optimises by hand, with an adversarial classifier under a second optimizer.
    scvi.model.TOTALVI.setup_anndata(data, batch_key="batch", protein_expression_obsm_key="protein_expression")
    model = scvi.model.TOTALVI(data)
    model.train(max_epochs=EPOCHS, batch_size=32, adversarial_classifier=True)
    return model.module


def chemprop():
    import lightning.pytorch as pl
    import numpy as np
    from chemprop import data, models, nn

    molecules = ["C" * length + end for length in range(1, 17) for end in ("O", "N", "Cl", "(=O)O")]
    targets = np.random.rand(len(molecules), 2)
    targets[::5, 1] = np.nan  # Chemprop's mark of a missing label.
    points = data.MoleculeDataset(list(map(data.MoleculeDatapoint.from_smi, molecules, targets)))
    model = models.MPNN(nn.BondMessagePassing(), nn.MeanAggregation(), nn.RegressionFFN(n_tasks=2), batch_norm=True)
    loaders = (data.build_dataloader(points, batch_size=8, shuffle=shuffle) for shuffle in (True, False))
    pl.Trainer(max_epochs=EPOCHS).fit(model, *loaders)
    return model


def tabular():
    import numpy as np
    import pandas as pd
    from pytorch_tabular import TabularModel
    from pytorch_tabular.config import DataConfig, OptimizerConfig, TrainerConfig
    from pytorch_tabular.models import FTTransformerConfig

    frame = pd.DataFrame(np.random.rand(300, 3), columns=list("abc"))
    frame["kind"], frame["label"] = np.random.choice(list("xyz"), 300), np.random.randint(3, size=300)
    model = TabularModel(
        data_config=DataConfig(target=["label"], continuous_cols=list("abc"), categorical_cols=["kind"]),
        model_config=FTTransformerConfig(task="classification", num_attn_blocks=1),
        optimizer_config=OptimizerConfig(lr_scheduler="StepLR", lr_scheduler_params={"step_size": 1}),
        trainer_config=TrainerConfig(max_epochs=EPOCHS, batch_size=16, load_best=False),
    )
    model.fit(frame)
    return model.model


def lightly():
    import copy

    import pytorch_lightning as pl
    import torch
    from lightly.loss import NTXentLoss
    from lightly.models.modules import MoCoProjectionHead
    from lightly.models.utils import deactivate_requires_grad, update_momentum
    from lightly.utils.scheduler import CosineWarmupScheduler

    class MoCo(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.student = torch.nn.Sequential(
                torch.nn.Conv2d(3, 4, 3), torch.nn.Flatten(), MoCoProjectionHead(144, 32, 16, batch_norm=True)
            )
            self.teacher = copy.deepcopy(self.student)
            deactivate_requires_grad(self.teacher)
            self.loss = NTXentLoss(memory_bank_size=(64, 16))

        def training_step(self, images):
            update_momentum(self.student, self.teacher, m=0.99)
            return self.loss(self.student(images), self.teacher(images.flip(-1)))

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.05)
            return [optimizer], [CosineWarmupScheduler(optimizer, 1, EPOCHS)]

    model = MoCo()
    images = torch.utils.data.DataLoader(torch.rand(256, 3, 8, 8), batch_size=16, shuffle=True, num_workers=2)
    pl.Trainer(max_epochs=EPOCHS).fit(model, images)
    return model


PROJECTS = {project.__name__: project for project in (forecasting, scvi, chemprop, tabular, lightly)}


def train(name):
    from lightning.pytorch import seed_everything

    seed_everything(0)
    digest = hashlib.sha256()
    for value in PROJECTS[name]().state_dict().values():
        digest.update(value.numpy().tobytes())
    print(f"\nweights {digest.hexdigest()}")


def run(name, *launcher):
    # Lightly would ask its makers' server for the latest version.
    env = {**os.environ, "LIGHTLY_DID_VERSION_CHECK": "True"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *launcher, os.path.abspath(__file__), "--train", name]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=900)
    if done.returncode:
        sys.exit(done.stderr)
    return re.findall(r"^weights (\w+)", done.stdout, re.M), re.findall(r"lightning-safe\[.*", done.stderr)


def main(names):
    for name in names or PROJECTS:
        stock, _ = run(name)
        safe, findings = run(name, "-m", "lightning_safe", "run")
        print(
            f"{name}: {'the same' if safe == stock else 'OTHER'} weights, {len(findings)} findings",
            *findings,
            sep="\n  ",
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        train(sys.argv[2])
    else:
        main(sys.argv[1:])
