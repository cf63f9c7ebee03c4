"""On a GPU no step waits for its loss, so a NaN is known only after the update."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.support.busy_gpu import BusyGPU
from tests.support.models import Net, loader, one_gpu, place_of, rank, rows, with_value
from tests.support.nccl import on_nccl


class SlowLoss(torch.autograd.Function):
    """Moves a loss to the GPU, and then keeps that busy."""

    @staticmethod
    def forward(ctx, loss, gpu):
        moved = loss.cuda()
        gpu.kept = moved.detach()  # The stand-in computes out of turn, and must not use this memory again.
        gpu.occupy()
        return moved

    @staticmethod
    def backward(ctx, gradient):
        return torch.ones(()), None


class OnBusyGPU(Net):
    """Computes on the CPU, since the stand-in's kernels do nothing. The GPU is busy until the next batch is moved."""

    def __init__(self, net=None):
        super().__init__(net)
        self.automatic_optimization = False  # Lightning would divide the loss on the GPU.

    def _apply(self, *_):
        return self

    def on_train_start(self):
        self.gpu = BusyGPU()

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.gpu.release()
        return batch

    def training_step(self, batch, batch_idx):
        loss = self.loss([field.cpu() for field in batch])
        self.optimizers().zero_grad()
        self.manual_backward(SlowLoss.apply(loss, self.gpu) if batch[0].is_cuda else loss)
        self.optimizers().step()

    def on_train_end(self):
        self.gpu.release()


@pytest.mark.parametrize("rows_in_epoch", [80, 4])
def test_no_step_waits_for_the_gpu(standin_nccl, rows_in_epoch):
    class Model(Net):
        on_before_batch_transfer, on_train_start = OnBusyGPU.on_before_batch_transfer, OnBusyGPU.on_train_start

        def training_step(self, batch, batch_idx):
            self.gpu.occupy()
            return self.loss(batch)

        def on_train_epoch_end(self):
            self.gpu.release()  # Checksums are compared at the start of an early epoch.

    def program():
        one_gpu(max_epochs=-1, max_steps=40).fit(model := Model(), loader(*rows(rows_in_epoch)))
        return model.gpu.waits

    assert standin_nccl.run(program).healthy() == 0


def test_stop_on_waits_and_keeps_the_weights(standin_nccl):
    def program():
        data = loader(with_value(rows()[0], (2, 0), torch.nan))
        try:
            one_gpu().fit(model := OnBusyGPU(), data)
        finally:
            print(f"waits: {model.gpu.waits}, finite: {model.net.weight.isfinite().all()}")

    outcome = standin_nccl.run(program, LIGHTNING_SAFE_STOP_ON="non-finite-loss")
    assert "batch[0] holds nan in row 2" in outcome.stopped_with("non-finite-loss")
    assert "waits: 1, finite: True" in outcome.output


@pytest.mark.parametrize(("width", "options"), [(4, {}), (2**15, {}), (2**15, dict(num_workers=1))])
@pytest.mark.parametrize("sample", [9, 31])
def test_the_row_is_named_a_step_late(standin_nccl, width, options, sample):
    def program():
        x = with_value(torch.ones(32, width), (sample, 1), torch.nan)
        model = OnBusyGPU(torch.nn.Linear(width, 3))
        one_gpu(max_epochs=1).fit(model, DataLoader(TensorDataset(x, rows()[1]), 4, **options))
        return model.gpu.waits

    outcome = standin_nccl.run(program)
    finding = outcome.warned_with("non-finite-loss")
    assert (
        f"at step {sample // 4}:" in finding
        and f"nan in row {sample % 4}," in finding
        and "weights are not finite" in finding
    )
    assert outcome.value == 0


def test_the_line_is_found_with_that_steps_count_and_batch_hooks(standin_nccl):
    class Model(OnBusyGPU):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return [*batch, torch.tensor(float(self.global_step != 5))]

        def loss(self, batch):
            return super().loss(batch[:2]) / batch[2]  # in step 5 only

    finding = standin_nccl.run(lambda: one_gpu().fit(Model(), loader())).warned_with("non-finite-loss")
    assert "at step 5" in finding and place_of("in step 5 only") in finding and "stand-in weights" in finding


def test_a_fault_that_needs_the_real_weights_gets_the_way_to_find_it(standin_nccl):
    class Model(OnBusyGPU):
        def loss(self, batch):
            return super().loss(batch) / (self.global_step != 5 or self.net.bias[0] < 50)

    def program():
        torch.nn.init.constant_((model := Model()).net.bias, 99)
        one_gpu().fit(model, loader())

    finding = standin_nccl.run(program).warned_with("non-finite-loss")
    assert "at step 5" in finding and 'stop_on="non-finite-loss"' in finding


def test_the_rank_whose_loss_was_bad_first_speaks(standin_nccl):
    class Model(OnBusyGPU):
        def loss(self, batch):
            return super().loss(batch) * (torch.nan if self.global_step >= 3 - rank() else 1)

    def program():
        trainer = on_nccl()
        trainer.strategy.configure_ddp = lambda: None  # The weights are on the CPU.
        trainer.fit(Model(), loader(*rows(64)))

    assert "on rank 1 at step 2" in standin_nccl.run_ranks(program)[0].warned_with("non-finite-loss")


def test_stand_in_weights_hide_no_nan_in_the_data(standin_nccl):
    class Model(OnBusyGPU):
        def __init__(self, name):
            super().__init__()
            self.name = name
            self.register_parameter(name, torch.nn.Parameter(torch.ones(4, 4)))

        def loss(self, batch):
            return super().loss([batch[0] + batch[0] @ getattr(self, self.name).log() / 99, batch[1]])

    def finding(name):
        data = loader(with_value(rows()[0], (9, 1), torch.nan))
        return standin_nccl.run(lambda: one_gpu().fit(Model(name), data)).warned_with("non-finite-loss")

    assert "at step 2: batch[0] holds nan in row 1" in finding("rates")
    assert "batch[0] holds nan in row 1" in finding("weights")


def test_a_nan_that_is_still_unread_when_a_hook_raises(standin_nccl):
    class Model(OnBusyGPU):
        def on_train_batch_end(self, *_):
            self.gpu.release()
            if self.net.weight.isnan().any():
                raise ValueError("it has diverged")

    outcome = standin_nccl.run(lambda: one_gpu().fit(Model(), loader(with_value(rows()[0], (9, 1), torch.nan))))
    assert outcome.code == 1 and "at step 2: batch[0] holds nan" in outcome.finding("non-finite-loss")
