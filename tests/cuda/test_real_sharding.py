"""FSDP and the flight recorder on the real NCCL."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import FSDPStrategy, ModelParallelStrategy
from torch.utils.data import DataLoader

from lightning_safe.distributed import flight_recorder
from tests.cuda.networks import Block, Classifier, gpt, texts
from tests.support.models import Net, loader, one_gpu, rank
from tests.support.nccl import on_nccl
from tests.support.programs import wait_for

pytestmark = pytest.mark.gpu
STRATEGIES = {
    "original": partial(FSDPStrategy, auto_wrap_policy={Block}, use_orig_params=True),
    "flat": partial(FSDPStrategy, auto_wrap_policy={Block}, use_orig_params=False),
    "fsdp2": partial(ModelParallelStrategy, tensor_parallel_size=1),
}


class Sharded(Classifier):
    def __init__(self, bad_step=None):
        super().__init__(gpt())
        self.bad_step = bad_step

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            from torch.distributed.fsdp import fully_shard

            for part in *self.net[1:3], self.net:
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (torch.nan if self.global_step == self.bad_step else 1)


def fit_sharded(kind, ranks, model, epochs, path=None):
    sizes = {"data_parallel_size": ranks} if kind == "fsdp2" else {}
    trainer = one_gpu(strategy=STRATEGIES[kind](**sizes), devices=ranks, max_epochs=epochs)
    torch.manual_seed(0)  # A resume must get the same data.
    trainer.fit(model, DataLoader(texts(32 * ranks), 8), ckpt_path=path)
    return trainer


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kind", ["original", "fsdp2"])
def test_fsdp_saves_resumes_and_reports_a_nan(real_ranks, kind, ranks):
    fit = partial(fit_sharded, kind, ranks)
    real_ranks.run_ranks(lambda: fit(Sharded(), 2).save_checkpoint("saved"), ranks)[0].healthy()
    outcome = real_ranks.run_ranks(lambda: fit(Sharded(bad_step=13), 4, "saved").global_step, ranks)[0]
    assert "at step 13" in outcome.warned_with("non-finite-loss") and outcome.value == 16


@pytest.mark.parametrize("ranks", [1, 2])
def test_fsdp_with_flat_parameters_reports_a_nan(real_ranks, ranks):
    """With no save, since ``FSDPStrategy.optimizer_state`` raises for such a model."""
    outcome = real_ranks.run_ranks(lambda: fit_sharded("flat", ranks, Sharded(bad_step=13), 4).global_step, ranks)[0]
    assert "at step 13" in outcome.warned_with("non-finite-loss")


def test_the_flight_recorder_has_the_fields_that_we_read(real_ranks):
    class Model(Net):
        def on_train_end(self):
            before = flight_recorder.latest_times()
            dist.all_reduce(torch.ones(7, device=self.device))
            assert wait_for(lambda: not flight_recorder.recent_collectives(before)[0].pending)
            [call] = flight_recorder.recent_collectives(before)
            assert (call.group, call.operation) == ("nccl group 0", "all_reduce of 7 element(s)")
            assert "in on_train_end" in flight_recorder.describe_code(flight_recorder.lines_of(call, []))

    for outcome in real_ranks.run_ranks(lambda: on_nccl().fit(Model(), loader())):
        outcome.healthy()


def test_sibling_groups_have_different_names(real_ranks):
    def program():
        device = torch.device("cuda", rank() % torch.cuda.device_count())
        dist.init_process_group("nccl", rank=rank(), world_size=2, device_id=device)
        group = dist.split_group(split_ranks=[[0], [1]])
        before = flight_recorder.latest_times()
        dist.all_reduce(torch.ones(1, device=device), group=group)
        names = list(flight_recorder.calls_started(before))
        dist.destroy_process_group()
        return names

    [first], [second] = (outcome.healthy() for outcome in real_ranks.run_ranks(program, TORCH_FR_BUFFER_SIZE=100))
    assert first != second
