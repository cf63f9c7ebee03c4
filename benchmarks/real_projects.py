"""Trains projects from PyPI on small random data, on stock Lightning and under `lightning-safe run`, and compares them.

With --ranks, validates the trained weights on two CPU ranks in both ways, and compares the values with one device's.

pip install chemprop darts gluonts lightly mlcolvar neuralforecast pina-mathlab pytorch-forecasting pytorch-tabular
pip install rectools scvi-tools segmentation-models-pytorch
python benchmarks/real_projects.py [--ranks] [NAME ...]

Before Python 3.13 rectools needs numpy 1, while neuralforecast's pyarrow needs numpy 2: run them in two environments.
"""

import hashlib
import json
import marshal
import math
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import CodeType

EPOCHS = 6
# Odd, so that two ranks cannot share the validation samples equally, and no multiple of the batch size.
HELD_OUT, BATCH = 37, 8
SAFE = ("-m", "lightning_safe", "run")


def waves(series, length):
    import numpy as np
    import pandas as pd

    rows = [(str(g), t, np.sin(t / 3 + g) + np.random.rand()) for g in range(series) for t in range(length)]
    return pd.DataFrame(rows, columns=["series", "time", "value"]).astype({"value": "float32"})


def time_series(series, length):
    from pytorch_forecasting import TimeSeriesDataSet

    return TimeSeriesDataSet(
        waves(series, length),
        time_idx="time",
        target="value",
        group_ids=["series"],
        max_encoder_length=8,
        max_prediction_length=3,
        static_categoricals=["series"],
        time_varying_known_reals=["time"],
        time_varying_unknown_reals=["value"],
    )


def image_loaders(labels, side=8, **options):
    import torch
    from torch.utils.data import DataLoader, TensorDataset

    for size, train in ((96, True), (HELD_OUT, False)):
        images = torch.rand(size, 3, side, side)
        yield DataLoader(TensorDataset(images, labels(images)), BATCH, shuffle=train, **options)


def classes(images):
    return images[:, :, 0, 0].argmax(1)


def usual_callbacks(pl, monitor="val_loss"):
    stopping = pl.callbacks.EarlyStopping(monitor, patience=EPOCHS)
    return [stopping, pl.callbacks.ModelCheckpoint(monitor=monitor), pl.callbacks.LearningRateMonitor()]


def fit(pl, model, *data, monitor="val_loss", callbacks=(), **options):
    trainer = pl.Trainer(max_epochs=EPOCHS, callbacks=[*usual_callbacks(pl, monitor), *callbacks], **options)
    trainer.fit(model, *data)
    return trainer


def forecasting():
    import lightning.pytorch as pl
    from pytorch_forecasting import TemporalFusionTransformer

    data = time_series(series=4, length=40)
    held_out = data.from_dataset(data, waves(1, HELD_OUT + 10)).to_dataloader(train=False, batch_size=BATCH)
    model = TemporalFusionTransformer.from_dataset(data, hidden_size=8)
    return fit(pl, model, data.to_dataloader(batch_size=16), held_out, gradient_clip_val=0.1)


def scvi():
    import scvi

    scvi.settings.seed = 0
    data = scvi.data.synthetic_iid()
    # TOTALVI optimises by hand, with an adversarial classifier under a second optimizer.
    scvi.model.TOTALVI.setup_anndata(data, batch_key="batch", protein_expression_obsm_key="protein_expression")
    model = scvi.model.TOTALVI(data)
    model.train(max_epochs=EPOCHS, batch_size=32, adversarial_classifier=True)
    return model.trainer


def chemprop():
    import lightning.pytorch as pl
    import numpy as np
    from chemprop import data, models, nn

    molecules = ["C" * length + end for length in range(1, 27) for end in ("O", "N", "Cl", "(=O)O")]
    targets = np.random.rand(len(molecules), 2)
    targets[::5, 1] = np.nan  # Chemprop's mark of a missing label.
    points = list(map(data.MoleculeDatapoint.from_smi, molecules, targets))
    layers = nn.BondMessagePassing(), nn.MeanAggregation(), nn.RegressionFFN(n_tasks=2)
    model = models.MPNN(*layers, batch_norm=True, metrics=[nn.RMSE(), nn.MAE(), nn.R2Score()])
    parts = (points[HELD_OUT:], True), (points[:HELD_OUT], False)
    return fit(pl, model, *(data.build_dataloader(data.MoleculeDataset(p), BATCH, shuffle=s) for p, s in parts))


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
        trainer_config=TrainerConfig(
            max_epochs=EPOCHS, batch_size=BATCH, early_stopping_patience=EPOCHS, load_best=False
        ),
    )
    return model.fit(frame[HELD_OUT:], frame[:HELD_OUT])


def lightly():
    import copy

    import pytorch_lightning as pl
    import torch
    from lightly.loss import NTXentLoss
    from lightly.models.modules import MoCoProjectionHead
    from lightly.models.utils import deactivate_requires_grad, update_momentum
    from lightly.utils.benchmarking import OnlineLinearClassifier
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
            self.probe = OnlineLinearClassifier(feature_dim=16, num_classes=3, topk=(1, 2))

        def training_step(self, batch, index):
            images, labels = batch
            update_momentum(self.student, self.teacher, m=0.99)
            features = self.student(images)
            probe_loss, values = self.probe.training_step((features.detach(), labels), index)
            self.log_dict(values, sync_dist=True, batch_size=len(labels))
            return self.loss(features, self.teacher(images.flip(-1))) + probe_loss

        def validation_step(self, batch, index):
            images, labels = batch
            _, values = self.probe.validation_step((self.student(images), labels), index)
            self.log_dict(values, sync_dist=True, batch_size=len(labels))

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.05)
            return [optimizer], [CosineWarmupScheduler(optimizer, 1, EPOCHS)]

    return fit(pl, MoCo(), *image_loaders(classes, num_workers=2), monitor="val_online_cls_loss")


def lightly_linear():
    import pytorch_lightning as pl
    from lightly.utils.benchmarking import LinearClassifier, MetricCallback
    from torch import nn

    backbone = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    model = LinearClassifier(backbone, BATCH, feature_dim=144, num_classes=3, topk=(1, 2))
    return fit(pl, model, *image_loaders(classes), callbacks=[MetricCallback()])


def darts():
    import pytorch_lightning as pl
    from darts import TimeSeries
    from darts.models import NBEATSModel
    from torchmetrics import MeanAbsoluteError, MetricCollection, R2Score

    series, held_out = (TimeSeries.from_values(waves(1, size + 10).value.to_numpy()) for size in (96, HELD_OUT))
    model = NBEATSModel(
        input_chunk_length=8,
        output_chunk_length=3,
        num_stacks=2,
        layer_widths=16,
        n_epochs=EPOCHS,
        batch_size=BATCH,
        torch_metrics=MetricCollection([MeanAbsoluteError(), R2Score()]),
        save_checkpoints=True,
        pl_trainer_kwargs={"callbacks": [pl.callbacks.EarlyStopping("val_loss", patience=EPOCHS)]},
    )
    return model.fit(series, val_series=held_out).trainer


def gluonts():
    import pandas as pd
    from gluonts.torch import DeepAREstimator

    start = pd.Period("2020-01-01", "D")
    data = [{"start": start, "target": rows.value.to_numpy()} for _, rows in waves(HELD_OUT, 40).groupby("series")]
    sizes = {"hidden_size": 8, "lags_seq": [1, 2, 7], "batch_size": BATCH, "num_batches_per_epoch": 10}
    estimator = DeepAREstimator("D", prediction_length=3, trainer_kwargs={"max_epochs": EPOCHS}, **sizes)
    return estimator.train_model(data, data).trainer


def neuralforecast():
    import pytorch_lightning as pl
    from neuralforecast import NeuralForecast
    from neuralforecast.models import NHITS

    trainers, steps = [], math.ceil(HELD_OUT / BATCH)
    model = NHITS(
        h=4,
        input_size=8,
        mlp_units=3 * [[16, 16]],
        batch_size=BATCH,
        valid_batch_size=BATCH,
        max_steps=EPOCHS * steps,
        val_check_steps=steps,
        early_stop_patience_steps=EPOCHS,
        # The project does not hand out its Trainer.
        callbacks=[pl.callbacks.LambdaCallback(on_fit_end=lambda trainer, _: trainers.append(trainer))],
    )
    frame = waves(HELD_OUT, 40)
    NeuralForecast([model], freq=1).fit(frame, val_size=4, id_col="series", time_col="time", target_col="value")
    return trainers[0]


def segmentation():
    import pytorch_lightning as pl
    import segmentation_models_pytorch as smp
    import torch

    class Segmenter(pl.LightningModule):
        """As in the project's tutorial, which keeps each step's counts and scores them at the end of the epoch."""

        def __init__(self):
            super().__init__()
            self.model = smp.Unet("mobilenet_v2", encoder_depth=3, encoder_weights=None, decoder_channels=(16, 8, 8))
            self.loss, self.outputs = smp.losses.DiceLoss("binary"), []

        def training_step(self, batch):
            return self.loss(self.model(batch[0]), batch[1])

        def validation_step(self, batch):
            self.outputs.append(smp.metrics.get_stats((self.model(batch[0]) > 0).long(), batch[1], mode="binary"))

        def on_validation_epoch_end(self):
            counts = [torch.cat(parts) for parts in zip(*self.outputs, strict=True)]
            self.log("per_image_iou", smp.metrics.iou_score(*counts, reduction="micro-imagewise"))
            self.log("dataset_iou", smp.metrics.iou_score(*counts, reduction="micro"))
            self.outputs.clear()

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=2e-3)
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    trainer = pl.Trainer(max_epochs=EPOCHS, log_every_n_steps=1)
    trainer.fit(Segmenter(), *image_loaders(lambda images: (images[:, :1] > 0.5).long(), side=32))
    return trainer


def rectools():
    import numpy as np
    import pandas as pd
    from rectools.dataset import Dataset
    from rectools.models import SASRecModel

    rows = [(user, item, 1.0, day) for user in range(96) for day, item in enumerate(np.random.permutation(20)[:8])]
    frame = pd.DataFrame(rows, columns=["user_id", "item_id", "weight", "datetime"])
    model = SASRecModel(
        n_factors=16,
        session_max_len=8,
        epochs=EPOCHS,
        batch_size=BATCH,
        get_val_mask_func=lambda rows: ((rows.user_id < HELD_OUT) & (rows.datetime == rows.datetime.max())).to_numpy(),
    )
    return model.fit(Dataset.construct(frame)).fit_trainer


def mlcolvar():
    import lightning.pytorch as pl
    import torch
    from mlcolvar.cvs import AutoEncoderCV
    from mlcolvar.data import DictDataset, DictModule
    from mlcolvar.utils.trainer import MetricsCallback

    data = DictModule(DictDataset({"data": torch.randn(96 + HELD_OUT, 6)}), [96, HELD_OUT], batch_size=BATCH)
    return fit(pl, AutoEncoderCV([6, 8, 2]), data, monitor="valid_loss", callbacks=[MetricsCallback()])


def pina():
    from pina import Trainer
    from pina.callback import MetricTracker
    from pina.model import FeedForward
    from pina.problem.zoo import Poisson2DSquareProblem
    from pina.solver import PhysicsInformedSingleModelSolver

    problem = Poisson2DSquareProblem()
    problem.discretise_domain(100)
    # The loss holds second derivatives of the network, in validation too.
    solver = PhysicsInformedSingleModelSolver(problem, FeedForward(2, 1))
    trainer = Trainer(solver, BATCH, train_size=0.8, val_size=0.2, max_epochs=EPOCHS, callbacks=[MetricTracker()])
    trainer.train()
    return trainer


# Each returns the Trainer that has fitted its model. Those of PINA and scvi-tools rely on their own training set-up.
ON_RANKS = [forecasting, chemprop, tabular, lightly, lightly_linear, darts, neuralforecast, segmentation]
ON_RANKS += [rectools, mlcolvar, gluonts]
PROJECTS = {project.__name__: project for project in (*ON_RANKS, scvi, pina)}


def pickle_to(path, value):
    import cloudpickle

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, part):
            # cloudpickle drops a function's file name, and lightning-safe reads the source of a validation step.
            is_code = isinstance(part, CodeType)
            return (marshal.loads, (marshal.dumps(part),)) if is_code else super().reducer_override(part)

    with open(path, "wb") as file:
        Pickler(file).dump(value)


def train(name, keep=""):
    from lightning.pytorch import seed_everything

    seed_everything(0)
    trainer, digest = PROJECTS[name](), hashlib.sha256()
    for value in trainer.lightning_module.state_dict().values():
        digest.update(value.numpy().tobytes())
    if keep:
        pickle_to(keep, (type(trainer), trainer.lightning_module, trainer.val_dataloaders))
    Path("result-0.json").write_text(json.dumps(digest.hexdigest()))


def validate(kept, devices):
    from lightning.pytorch import seed_everything

    seed_everything(0)
    trainer_class, model, loader = pickle.loads(Path(kept).read_bytes())
    trainer = trainer_class(accelerator="cpu", devices=int(devices), strategy="auto" if devices == "1" else "ddp")
    (values,) = trainer.validate(model, loader)
    Path(f"result-{trainer.global_rank}.json").write_text(json.dumps(values))


def run(*arguments, launcher=()):
    """Returns each rank's result, and the findings in full."""
    # Lightly would ask its makers' server for the latest version.
    env = {**os.environ, "LIGHTLY_DID_VERSION_CHECK": "True"}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *launcher, os.path.abspath(__file__), *arguments]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
        results = [json.loads(path.read_text()) for path in Path(folder).glob("result-*.json")]
    if done.returncode:
        raise ChildProcessError(f"{' '.join(command)} failed:\n{done.stderr[-3000:]}")
    return results, re.findall(r"lightning-safe\[.*(?:\n +\S.*)*", done.stderr)


def compare_weights(name):
    stock, _ = run("--train", name)
    safe, findings = run("--train", name, launcher=SAFE)
    return f"{'the same' if safe == stock else 'OTHER'} weights", findings


def compare_ranks(name):
    with tempfile.TemporaryDirectory() as folder:
        kept = os.path.join(folder, "model.pickle")
        run("--train", name, kept)
        (one,), _ = run("--validate", kept, "1")
        stock, _ = run("--validate", kept, "2")
        safe, findings = run("--validate", kept, "2", launcher=SAFE)

    def worst(ranks):
        gaps = [(abs(rank.get(key, math.inf) - one[key]) / max(1, abs(one[key])), key) for rank in ranks for key in one]
        return "{:.1e} ({})".format(*max(gaps, key=lambda gap: (math.isnan(gap[0]), gap)))

    return f"{len(one)} values, off by {worst(stock)} on stock and by {worst(safe)} under lightning-safe", findings


def main(compare, names):
    has_failed = False
    for name in names:
        try:
            outcome, findings = compare(name)
            print(f"{name}: {outcome}, {len(findings)} findings", *findings, sep="\n  ", flush=True)
        except (ChildProcessError, subprocess.TimeoutExpired) as error:
            has_failed = True
            print(f"{name}: {error}", flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--train", *arguments]:
            train(*arguments)
        case ["--validate", *arguments]:
            validate(*arguments)
        case ["--ranks", *names]:
            main(compare_ranks, names or [project.__name__ for project in ON_RANKS])
        case names:
            main(compare_weights, names or PROJECTS)
