"""Errors on a GPU. The stand-in's kernels do nothing, so a kernel's failure is injected where it would strike."""

import os
import signal
import threading
from pathlib import Path

import pytest
import torch
import torchmetrics
from pytorch_lightning.callbacks import OnExceptionCheckpoint
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from tests.support import cuda_standin as gpu
from tests.support.models import Net, ddp, loader, notes, one_gpu, rows, with_value
from tests.support.programs import wait_for

pytestmark = pytest.mark.compat


def at_step(model, step, fault):
    """Has the fault strike on the GPU, and only there, as the step starts."""

    def on_train_batch_start(batch, batch_idx):
        if model.global_step == step:
            fault()

    model.on_train_batch_start = on_train_batch_start
    return model


def state_and_ticks(stat):
    fields = stat.read_text().rpartition(") ")[2].split()
    return fields[0], int(fields[11]) + int(fields[12])


def kill_context_once_gloo_is_idle():
    """gloo's thread aborts the process if it frees a pinned buffer on a dead context."""
    ours = {str(thread.native_id) for thread in threading.enumerate()}
    native = [task / "stat" for task in Path("/proc/self/task").iterdir() if task.name not in ours]
    before = {stat: state_and_ticks(stat)[1] for stat in native}
    for stat, ticks in before.items():  # The thread that polls the sockets may never sleep.
        assert wait_for(lambda stat=stat, ticks=ticks: (now := state_and_ticks(stat))[0] == "S" or now[1] > ticks + 5)
    gpu.kill_context()


def fit(model, data=loader, **flags):
    return lambda: one_gpu(**flags).fit(model, data())


def test_a_bad_label_is_found_although_the_weights_are_gone_and_the_error_is_late(standin):
    model = at_step(Net(), 7, gpu.kill_context)
    finding = standin.run(fit(model, lambda: loader(y=with_value(rows()[1], 21, 7)))).stopped_with("label-out-of-range")
    for words in "batch[1] holds the label 7", "in sample 21 of", "models.py", "batch 5", "confirmed by running":
        assert words in finding


def test_the_first_error_survives_a_teardown_on_the_dead_context(standin):
    def program():
        with pytest.raises(RuntimeError) as raised:
            fit(
                at_step(Net(), 1, gpu.kill_context), callbacks=[OnExceptionCheckpoint(".")], enable_checkpointing=True
            )()
        assert "training_step" in [entry.name for entry in raised.traceback]
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        return notes(raised.value)

    note = standin.run(program).healthy()
    assert "[cuda-context-dead]" in note and "inconclusive" in note and "CUDA_LAUNCH_BLOCKING" in note


def test_the_replay_neither_logs_nor_steps_and_follows_the_users_hooks(standin):
    class Model(Net):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.seen = torchmetrics.SumMetric(nan_strategy="disable")

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[::-1]

        def training_step(self, batch):
            y, x = batch
            self.log("epoch", float(self.current_epoch), batch_size=1)
            (optimizer := self.optimizers()).zero_grad()
            if not x.is_cuda:
                assert self.device.type == "cpu" and self.trainer.training
                self.trainer.save_checkpoint("replayed.ckpt")
                self.logger.experiment.add_image("x", x)
                optimizer.step()
                torch.ones(2, device="cuda").cuda() + self.all_gather(torch.ones(2).to("cuda:0"))
            self.manual_backward(self.loss((x, y)))
            optimizer.step()

    program = fit(at_step(Model(), 1, gpu.kill_context), lambda: loader(y=with_value(rows()[1], 0, 7)))
    standin.run(program).stopped_with("label-out-of-range")
    assert os.listdir() == []


def test_a_cause_that_depends_on_lost_weights_is_only_likely(standin):
    class Model(Net):
        def loss(self, batch):
            return functional.binary_cross_entropy(self(batch[0]), torch.ones(4, 3, device=self.device))

    finding = standin.run(fit(at_step(Model(), 1, gpu.kill_context))).stopped_with("probability-out-of-range")
    assert "likely" in finding and "confirmed" not in finding


@pytest.mark.parametrize(("length", "largest", "finding_id", "words"), [
    (8, 50, "token-out-of-range", ["batch['input_ids'] holds the token 50", "word_embeddings has 50 rows"]),
    (20, 49, "position-out-of-range", ["batch['input_ids'] is 20 tokens long", "position_embeddings has 18 rows"]),
])  # fmt: skip
def test_roberta_with_a_token_or_a_position_too_many(standin, length, largest, finding_id, words):
    pytest.importorskip("transformers")

    def program():
        import transformers

        class Model(Net):
            def loss(self, batch):
                return self.net(**batch).loss

        sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
        config = transformers.RobertaConfig(vocab_size=50, max_position_embeddings=18, **sizes)
        ids = with_value(torch.full((2, length), 5), (1, 3), largest)
        batch = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": torch.tensor([0, 1])}
        model = at_step(Model(transformers.RobertaForSequenceClassification(config)), 0, gpu.kill_context)
        one_gpu(precision="16-mixed").fit(
            model, DataLoader([0], collate_fn=lambda _: transformers.BatchEncoding(batch))
        )

    finding = standin.run(program).stopped_with(finding_id)
    for word in words:
        assert word in finding


def test_a_library_that_fails_for_good_is_not_the_models_fault(standin):
    model = at_step(Net(), 8, lambda: gpu.fail("cublasSgemm_v2", gpu.EXECUTION_FAILED))
    finding = standin.run(fit(model)).stopped_with("cuda-library-fault")
    for words in (
        "EXECUTION_FAILED",
        "epoch 1, batch 0",
        "backward pass of",
        "models.py",
        "confirmed: a small plain GEMM",
    ):
        assert words in finding


def test_a_library_that_fails_once_may_be_at_odds_with_one_shape(standin):
    class Model(Net):
        def forward(self, x):
            gpu.fail("cublasSgemm_v2", gpu.EXECUTION_FAILED)
            try:
                return x @ self.net.weight.T
            finally:
                gpu.fail("cublasSgemm_v2", 0)

    assert "likely: the context is alive" in standin.run(fit(Model())).stopped_with("cuda-library-fault")


@pytest.mark.parametrize(("held", "verdict"), [(16200, "confirmed"), (0, "likely")])
def test_a_failed_allocation_with_a_live_context_is_low_memory(standin, held, verdict):
    def fault():
        os.environ["STANDIN_OTHERS_MIB"] = str(held)
        gpu.fail("cublasSgemm_v2", gpu.ALLOC_FAILED)

    outcome = standin.run(fit(at_step(Net(), 1, fault)))
    assert f"evidence: {verdict}" in outcome.stopped_with("out-of-memory")
    assert ("gpu-memory-held" in outcome.ids) == bool(held)


def test_out_of_memory_keeps_its_type_says_who_holds_what_and_allows_a_retry(standin):
    class Model(Net):
        def forward(self, x):
            self.scratch = torch.empty(len(x) ** 4 * 2**20, dtype=torch.uint8, device=self.device)
            return self.net(x)

    def program():
        model = Model()
        model.register_buffer("table", torch.zeros(2**20))
        with pytest.raises(torch.OutOfMemoryError) as raised:
            one_gpu().fit(model, loader(batch_size=16))
        one_gpu().fit(model, loader(batch_size=2))
        return notes(raised.value)

    note = standin.run(program, STANDIN_OTHERS_MIB=9216).healthy()
    assert "weights 4 MiB" in note and "other processes 8.0 GiB" in note and "[gpu-memory-held]" in note


class Unregistered(Net):
    def __init__(self):
        super().__init__()
        self.scale = {"class": torch.ones(3)}

    def forward(self, x):
        return self.net(x) * self.scale["class"]


class AsWeight(Net):
    def __init__(self):
        super().__init__()
        self.class_weights = torch.ones(3)

    def loss(self, batch):
        return functional.cross_entropy(self(batch[0]), batch[1], weight=self.class_weights)


class MadeEarlier(Net):
    def forward(self, x):
        noise = torch.randn(4, 4)
        shifted = x + noise
        return self.net(shifted)


class MadeInLine(Net):
    def forward(self, x):
        return self.net(x + torch.zeros(4))


class MovesTheOthers(Net):
    MEAN = torch.zeros(4)

    def __init__(self):
        super().__init__()
        self.scales = torch.ones(2, 4)

    def forward(self, x):
        return self.net((x - self.MEAN.to(x.device)) * self.scales[0].cuda() + torch.ones(4).to(x) + torch.zeros(4))


class ChangesOnlyTheDtype(AsWeight):
    def forward(self, x):
        return self.net(x) * self.class_weights.to(x.dtype)


class Masked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mask = torch.ones(4)

    def named_parameters(self):
        return super().named_parameters()

    def forward(self, x):
        return x * self.mask


def with_its_own_named_parameters():
    return Net(torch.nn.Sequential(Masked(), torch.nn.Linear(4, 3)))


class ForgetsTheLabels(Net):
    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch[0].to(device), batch[1]


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (Unregistered, "self.scale['class'] is not registered"),
        (AsWeight, 'register_buffer("class_weights"'),
        (MadeEarlier, "by `noise = torch.randn(4, 4)`"),
        (MadeInLine, "`torch.zeros(4)` makes a tensor on the CPU"),
        (MovesTheOthers, "`torch.zeros(4)` makes a tensor on the CPU"),
        (ChangesOnlyTheDtype, 'register_buffer("class_weights"'),
        (with_its_own_named_parameters, "self.net.0.mask is not registered"),
        (ForgetsTheLabels, "batch[1] was left on the CPU"),
    ],
)
def test_a_tensor_left_on_the_cpu(standin, model, words):
    assert words in standin.run(fit(model())).stopped_with("tensor-on-cpu")


def test_a_cpu_tensor_that_is_never_mixed_in_is_healthy(standin):
    model = Net()
    model.statistics = torch.ones(3)
    standin.run(fit(model)).healthy()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_dataset_on_the_gpu_needs_a_loader_without_workers(standin, workers):
    def batches():
        x, y = (tensor.cuda() for tensor in rows())
        return DataLoader(
            torch.utils.data.Subset(torch.utils.data.TensorDataset(x, y), range(8)), 4, num_workers=workers
        )

    outcome = standin.run(fit(Net(), batches))
    if workers:
        assert "dataset.dataset.tensors[0] is a CUDA tensor" in outcome.stopped_with("cuda-in-dataset")
    else:
        outcome.healthy()


@pytest.mark.parametrize("start_method", ["fork", "popen"])
@pytest.mark.slow
def test_under_ddp_the_failing_rank_does_the_replay(standin, start_method):
    def program():
        model = Net(nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 3)))
        at_step(model, 1, lambda: model.global_rank == 1 and kill_context_once_gloo_is_idle())
        tokens = torch.full((32,), 12 if int(os.environ.get("LOCAL_RANK", 1)) else 1)
        ddp({"start_method": start_method, "process_group_backend": "gloo"}, accelerator="cuda").fit(
            model, loader(tokens)
        )

    outcome = standin.run(program) if start_method == "fork" else standin.run_ranks(program)[1]
    assert "rank 1, training" in outcome.stopped_with("token-out-of-range")
