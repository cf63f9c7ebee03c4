"""Resumes pytorch-forecasting under `lightning-safe run`, and compares it with an uninterrupted stock run.

Its synchronized batch sampler shuffles with numpy, and its models have an `on_load_checkpoint` that is not about data.

pip install pytorch-forecasting
python benchmarks/real_resumes.py
"""

import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from real_projects import EPOCHS, time_series


def forecasting():
    """Returns the model, its training loader and its validation loader."""
    from pytorch_forecasting import TemporalFusionTransformer

    data = time_series(series=8, length=20)
    loaders = (data.to_dataloader(train, batch_size=8, batch_sampler="synchronized") for train in (True, False))
    return TemporalFusionTransformer.from_dataset(data, hidden_size=8), *loaders


def train(path=None):
    """Saves inside the second epoch and at each epoch's end. Writes the batches and the weights to `result.json`."""
    import lightning.pytorch as pl

    class Batches(pl.Callback):
        def on_train_batch_start(self, trainer, model, batch, batch_idx):
            batches.append(digest([batch[0]["decoder_target"]]))

    pl.seed_everything(0)
    batches = []
    model, training, validation = forecasting()
    savers = [
        pl.callbacks.ModelCheckpoint("inside", "{epoch}", every_n_train_steps=len(training) * 3 // 2, save_top_k=-1),
        pl.callbacks.ModelCheckpoint("end", "{epoch}", save_top_k=-1),
    ]
    trainer = pl.Trainer(max_epochs=EPOCHS, gradient_clip_val=0.1, callbacks=[Batches(), *savers])
    # The hyperparameters hold pytorch-forecasting's own classes, on stock too.
    trainer.fit(model, training, validation, ckpt_path=path, weights_only=False)
    Path("result.json").write_text(json.dumps({"batches": batches, "weights": digest(model.state_dict().values())}))


def digest(tensors):
    return hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in tensors)).hexdigest()


def run(folder, *arguments, safe=True):
    """Returns the result of one run in a new process, and its findings."""
    launcher = ["-m", "lightning_safe", "run"] if safe else []
    command = [sys.executable, *launcher, os.path.abspath(__file__), "--train", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=900)
    if done.returncode:
        sys.exit(done.stderr)
    findings = re.findall(r"lightning-safe\[.*(?:\n  .*)*", done.stderr)
    return json.loads(Path(folder, "result.json").read_text()), findings


def show(name, result, findings, whole):
    due = whole["batches"][-len(result["batches"]) :]
    same = sum(got == want for got, want in zip(result["batches"], due, strict=False))
    verdict = "exact" if result["weights"] == whole["weights"] else "NOT EXACT"
    print(f"{name}: {verdict}, {same} of {len(result['batches'])} batches the same, {len(findings)} findings")
    for finding in findings:
        print(finding)


def main():
    with tempfile.TemporaryDirectory() as stock, tempfile.TemporaryDirectory() as ours:
        whole, _ = run(stock, safe=False)
        show("uninterrupted", *run(ours), whole)
        show("resumed inside an epoch", *run(ours, "inside/epoch=1.ckpt"), whole)
        show("resumed at an epoch's end", *run(ours, "end/epoch=1.ckpt"), whole)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--train"]:
        train(*sys.argv[2:])
    else:
        main()
