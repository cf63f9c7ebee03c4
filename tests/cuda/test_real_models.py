"""Realistic models on a real GPU: beside stock, compiled, and with a fault in them."""

import zlib
from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader

from tests.cuda.networks import CLASSES, LARGE, Classifier, ScaledByRow, gpt, images, resnet, texts
from tests.support.models import one_gpu
from tests.support.nccl import on_nccl
from tests.support.programs import run_script

pytestmark = pytest.mark.gpu


def checksum(model):
    return [zlib.crc32(tensor.cpu().numpy().tobytes()) for tensor in model.state_dict().values()]


def beside_stock(machine, train, **variables):
    """What ``train(accelerator)`` returns on stock and with us, each in a process of its own and with no finding."""
    stocks, ours = (machine.run(partial(train, name), **variables).healthy() for name in ("cuda", "safe_cuda"))
    return stocks, ours


def fit_roberta(fault, nccl):
    from transformers import RobertaConfig, RobertaForSequenceClassification

    class Model(Classifier):
        def training_step(self, batch, batch_idx):
            return self.net(batch[0], labels=batch[1]).loss

    config = RobertaConfig(vocab_size=CLASSES, num_hidden_layers=4, num_labels=3)
    tokens, labels = torch.randint(3, CLASSES, (512, 128)), torch.randint(3, (512,))
    (tokens if fault == "token" else labels)[16 * 11 + 5] = CLASSES + 7
    data = DataLoader(list(zip(tokens, labels, strict=True)), 16, num_workers=2, pin_memory=True)
    trainer = (on_nccl if nccl else one_gpu)(devices=1, precision="16-mixed", use_distributed_sampler=False)
    trainer.fit(Model(RobertaForSequenceClassification(config)), data)


@pytest.mark.slow
@pytest.mark.parametrize("nccl", [False] * 5 + [True])
@pytest.mark.parametrize("fault", ["token", "label"])
def test_a_bad_index_in_roberta_with_workers_and_pinned_memory(fault, nccl):
    """Ten times without NCCL, since an abort would come from a race."""
    outcome = run_script(f"from {__name__} import fit_roberta; fit_roberta({fault!r}, {nccl})")
    finding = outcome.finding(f"{fault}-out-of-range")
    assert outcome.code == 1 and f"{CLASSES + 7}" in finding and "batch 11" in finding and "confirmed" in finding


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("network", ["resnet", "gpt"])
def test_weights_and_memory_are_stocks(real_gpus, network, precision):
    def train(accelerator):
        torch.manual_seed(0)
        net, data = (resnet(18), images(640, 112)) if network == "resnet" else (gpt(4, 256), texts(640))
        trainer = one_gpu(accelerator=accelerator, precision=precision, deterministic=True)
        trainer.fit(model := Classifier(net), DataLoader(data, 32, shuffle=True, pin_memory=True))
        pinned = torch.cuda.host_memory_stats()["allocated_bytes.peak"]
        return checksum(model), torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved(), pinned

    (*stocks, stocks_pinned), (*ours, our_pinned) = beside_stock(real_gpus, train)
    assert ours == stocks
    assert our_pinned <= 3 * stocks_pinned + 2**12  # The batches that the GPU has not finished, and the losses.


@pytest.mark.parametrize("stop_on", ["", "non-finite-loss"])
@pytest.mark.parametrize("network", LARGE)
def test_the_line_of_a_nan_in_a_large_batch(real_gpus, network, stop_on):
    def program():
        make, rows = LARGE[network]
        net, data = make(5 * rows)
        data.tensors[0][3 * rows + 7] = 0
        one_gpu(max_epochs=1).fit(ScaledByRow(net), DataLoader(data, rows, pin_memory=True))

    finding = real_gpus.run(program, LIGHTNING_SAFE_STOP_ON=stop_on).finding("non-finite-loss")
    assert "at step 3" in finding and "networks.py" in finding and "divided by 0" in finding, finding


def test_the_sample_with_a_nan_in_a_batch_too_large_to_replay(real_gpus):
    def program():
        (data := images(640)).tensors[0][400, 0, 0, 0] = torch.nan
        one_gpu(max_epochs=1, precision="bf16-mixed").fit(Classifier(resnet(50)), DataLoader(data, 128))

    finding = real_gpus.run(program).warned_with("non-finite-loss")
    assert "at step 3" in finding and "sample 400" in finding, finding


def test_overflows_that_the_scaler_skips_are_healthy(real_gpus):
    def train(accelerator):
        torch.manual_seed(0)
        trainer = one_gpu(accelerator=accelerator, precision="16-mixed", deterministic=True)
        scaler = trainer.precision_plugin.scaler = torch.amp.GradScaler(init_scale=2.0**40, growth_interval=3)
        trainer.fit(model := Classifier(gpt()), DataLoader(texts(640), 8))
        assert scaler.get_scale() < 2.0**30
        return checksum(model), scaler.get_scale()

    stocks, ours = beside_stock(real_gpus, train)
    assert ours == stocks


class Validated(Classifier):
    def validation_step(self, batch, batch_idx):
        self.log("loss", self.training_step(batch, batch_idx))


@pytest.mark.parametrize("compiled", ["net", "module"])
def test_compilations_are_stocks(real_gpus, compiled):
    def train(accelerator):
        model = Validated(gpt(1))
        if compiled == "net":
            model.net.compile(mode="reduce-overhead")
        else:
            model = torch.compile(model, mode="reduce-overhead")
        trainer = one_gpu(accelerator=accelerator, precision="bf16-mixed", max_epochs=3)
        trainer.fit(model, DataLoader(texts(800), 8), DataLoader(texts(32), 8))
        counters = torch._dynamo.utils.counters
        return counters["stats"]["unique_graphs"], counters["frames"]["total"], counters["inductor"]["cudagraph_skips"]

    stocks, ours = beside_stock(real_gpus, train, TORCHINDUCTOR_COMPILE_THREADS=1)
    assert ours == stocks


def test_a_cold_max_autotune_is_no_stall(real_gpus, tmp_path):
    def program():
        (model := Classifier(gpt(1))).net.compile(mode="max-autotune")
        one_gpu(precision="bf16-mixed").fit(model, DataLoader(texts(32), 8))

    caches = dict(TORCHINDUCTOR_CACHE_DIR=tmp_path / "inductor", TRITON_CACHE_DIR=tmp_path / "triton")
    real_gpus.run(program, LIGHTNING_SAFE_STALL_SECONDS=10, TORCHINDUCTOR_COMPILE_THREADS=4, **caches).healthy()


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_users_search_for_synchronisations_finds_none_of_ours(real_gpus, precision):
    class Model(Classifier):
        def on_train_start(self):
            torch.cuda.set_sync_debug_mode("error")

        def on_train_end(self):
            torch.cuda.set_sync_debug_mode("default")

    def train(accelerator):
        trainer = one_gpu(accelerator=accelerator, precision=precision)
        trainer.fit(Model(gpt()), DataLoader(texts(320), 8, pin_memory=True))

    beside_stock(real_gpus, train)
