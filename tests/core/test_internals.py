"""Fails when a private name of torch or Lightning that we rely on changes. Those of DDP are in distributed/."""

import inspect
import multiprocessing
from multiprocessing.reduction import ForkingPickler

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import DDPStrategy

from lightning_safe.checkpoints.signals import signal_internals
from lightning_safe.core import torch_internals
from lightning_safe.distributed.flight_recorder import _KNOWN_FUNCTIONS, _KNOWN_HANDLERS
from lightning_safe.host import internals
from lightning_safe.launch import ddp
from tests.support.models import Net, loader, one_cpu
from tests.support.versions import BROADCASTS_EVERY_STEP, reads_saved_tensors

pytestmark = pytest.mark.compat


@pytest.mark.parametrize(
    ("owner", "names"),
    [
        (pl.Trainer, "_run _teardown _active_loop"),
        (pl.LightningModule, "_call_batch_hook _apply_batch_transfer_handler"),
        (pl.plugins.Precision, "_after_closure"),
        (
            pl.callbacks.ModelCheckpoint(),
            "_link_checkpoint _save_topk_checkpoint _enable_version_counter "
            "_find_last_checkpoints _every_n_train_steps _train_time_interval",
        ),
        (
            pl.trainer.connectors.checkpoint_connector._CheckpointConnector(None),
            "_parse_ckpt_path _loaded_checkpoint resume_start restore_model restore_optimizers_and_schedulers",
        ),
        (pl.plugins.AsyncCheckpointIO(), "_executor _error"),
        (torch.nn.Module(), "_buffers _non_persistent_buffers_set _state_dict_hooks"),
        (pl.loops._FitLoop, "_can_stop_early _load_combined_loader_states _should_reload_train_dl"),
        (pl.loops._EvaluationLoop, "_evaluation_step _on_evaluation_end"),
        (pl.loops._PredictionLoop, "_predict_step"),
        (pl.loops._TrainingEpochLoop, "_num_ready_batches_reached _should_accumulate _on_before_fetch _on_after_fetch"),
        (pl.callbacks.ModelCheckpoint(), "_every_n_train_steps _last_global_step_saved"),
        (pl.loops._TrainingEpochLoop, "_is_training_done"),
        (pl.loops._EvaluationLoop, signal_internals.EVALUATED_LOADER),
        (ForkingPickler, "_extra_reducers"),
        (multiprocessing.Process(), "_target"),
        (torch.utils.data._utils.worker, "_worker_loop ManagerWatchdog"),
        (DDPStrategy(), "_accelerator _configure_launcher _setup_model _ddp_kwargs _start_method _launcher"),
        (ddp._SubprocessScriptLauncher, "_call_children_scripts"),
        (ddp._ChildProcessObserver, "_run"),
        (
            ddp._MultiProcessingLauncher(DDPStrategy()),
            "_strategy _start_method _already_fit _wrapping_function _collect_rank_zero_results "
            "_recover_results_in_main_process",
        ),
        (pl.plugins.XLAPrecision, "_xla_wrap_closure"),
        (torch.cuda, "_lazy_call"),
        (torch._C, "_current_graph_task_id"),
        (torch._C._distributed_c10d, "_dump_fr_trace"),
        (torch._C._distributed_c10d.ProcessGroup, "_get_sequence_number_for_group _get_backend"),
        (torch.distributed.PrefixStore, "_underlying_non_prefix_store"),
        (pl.trainer.connectors.signal_connector._SignalConnector, " ".join(_KNOWN_HANDLERS)),
    ],
)
def test_names_exist(owner, names):
    assert [name for name in names.split() if not hasattr(owner, name)] == []


@pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch")
def test_names_of_the_cuda_build():
    assert "sm_90" in torch_internals.compiled_architectures()
    assert all(hasattr(torch._C, name) for name in ("_cuda_getDeviceCount", "_cuda_clearCublasWorkspaces"))
    assert "includeStackTraces" in torch._C._distributed_c10d._dump_nccl_trace.__doc__


def test_the_functions_that_we_recognise_in_a_stack():
    owners = [
        *(pl.Trainer, pl.LightningModule, DDPStrategy, pl.callbacks.ModelCheckpoint, pl.loops._FitLoop),
        *(pl.loops._TrainingEpochLoop, pl.trainer.connectors.logger_connector.result._ResultCollection),
        *(torch.nn.parallel.DistributedDataParallel, torch.utils.data.dataloader._BaseDataLoaderIter),
    ]
    missing = {name for name in _KNOWN_FUNCTIONS if not any(hasattr(owner, name) for owner in owners)}
    assert missing <= (set() if BROADCASTS_EVERY_STEP else {"_broadcast_sigterm_tensor"})
    assert "batch" in inspect.signature(pl.loops._EvaluationLoop._evaluation_step).parameters
    assert "batch" in inspect.signature(pl.loops._PredictionLoop._predict_step).parameters


def test_the_name_of_the_barrier_that_ends_a_save():
    assert f'barrier("{signal_internals.SAVE_BARRIER}")' in inspect.getsource(pl.Trainer.save_checkpoint)


def test_the_accessors_on_a_running_trainer():
    class Model(Net):
        def on_train_batch_end(self, *_):
            trainer = self.trainer
            self.log("seen", 1.0)
            assert internals.position(trainer) == ("training", 0, 0, 1, 0)
            assert internals.active_loaders(trainer) == [trainer.train_dataloader]
            assert internals.validation_loaders(trainer) == []
            assert internals.training_fetcher(trainer).length == 1
            assert internals.step_metric(internals.result_collections(trainer)[0], "on_train_batch_end.seen") is None
            assert internals.broadcasts_every_step(trainer) == bool(BROADCASTS_EVERY_STEP)

    (trainer := one_cpu(max_epochs=1, limit_train_batches=1)).fit(Model(), loader())
    assert internals.logged_names(trainer) == ["seen"]


def test_what_is_read_from_a_graph():
    scores = torch.ones(2, 3, requires_grad=True).softmax(-1)
    node = scores.grad_fn
    assert [tuple(result.shape) for result in torch_internals.results_of(node)] == [(2, 3)]
    assert torch_internals.axis_of(node) == -1


@reads_saved_tensors
def test_the_tensors_that_a_graph_keeps():
    scores = torch.ones(2, 3, requires_grad=True).softmax(-1)
    node = scores.grad_fn
    assert [tensor.data_ptr() for tensor in torch_internals.saved_tensors(node)] == [scores.data_ptr()]
    scores.sum().backward()
    assert torch_internals.saved_tensors(node) == []


def test_compiled_modules_are_seen_through():
    layer = torch.nn.Linear(1, 1)
    assert torch_internals.uncompiled(torch.compile(layer, backend="eager")) is layer
    layer.compile(backend="eager")
    assert "_compiled_call_impl" in vars(layer)
