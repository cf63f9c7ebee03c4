"""Atomic saves, and the checks of the folder and the hyperparameters before the first step."""

import contextlib
import copy
import errno
import fcntl
import functools
import inspect
import io
import os
import pickle
import resource
import shutil
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import psutil
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

from lightning_safe import LightningSafeError, SafeTrainer
from lightning_safe.checkpoints import atomic_save, folders
from tests.support.models import AllStages, Net, Steps, findings_warned, loader, notes, one_cpu

pytestmark = pytest.mark.compat
LOADS_WEIGHTS_ONLY = "weights_only" in inspect.signature(pl.Trainer.fit).parameters


def saving(saver=None, **flags):
    return one_cpu(enable_checkpointing=True, callbacks=[saver or ModelCheckpoint("saved")], **flags)


def fitted():
    (trainer := one_cpu(max_steps=1)).fit(Net(), loader())
    return trainer


def listing(folder):
    paths = sorted(Path(folder).iterdir())
    return [(path.name, path.is_symlink() and os.readlink(path), path.lstat().st_mode) for path in paths]


MEBIBYTE = 2**20


def with_ballast(model, mebibytes=1):
    model.register_buffer("ballast", torch.zeros(mebibytes * MEBIBYTE // 4))
    return model


def small_disk(monkeypatch, mebibytes, is_quota=False):
    """Gives the folder "saved" only so much room. A quota does not show in the free space."""

    def free():
        return int(mebibytes * MEBIBYTE) - sum(path.lstat().st_size for path in Path("saved").glob("*"))

    class File(io.FileIO):
        def write(self, data):
            if (room := free()) <= 0:
                raise refusal(errno.EDQUOT if is_quota else errno.ENOSPC)
            return super().write(memoryview(data)[:room])

    def open_file(path, mode="r", *args, real=Path.open, **kwargs):
        return io.BufferedWriter(File(path, mode)) if mode in ("xb", "wb") else real(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", open_file)
    if not is_quota:
        monkeypatch.setattr(folders, "free_space", lambda _: free())


def refusal(number):
    return OSError(number, os.strerror(number))


class OwnIO(TorchCheckpointIO):
    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint, f"{path}.own")


@pytest.mark.parametrize(
    ("options", "plugin"),
    [
        (dict(monitor="val_loss", save_top_k=2, save_last="link"), None),
        (dict(save_last="link", every_n_train_steps=3), None),
        (dict(save_last=True, filename="one/{step}"), None),
        (dict(save_top_k=-1), AsyncCheckpointIO),
        ({}, OwnIO),
    ],
)
def test_the_files_are_those_of_stock(options, plugin):
    def observe(build, folder):
        saver = ModelCheckpoint(folder, **options)
        trainer = build(max_epochs=3, accelerator="cpu", callbacks=[saver], plugins=plugin and [plugin()])
        trainer.fit(AllStages(), loader(), loader())
        return listing(folder), type(trainer.strategy.checkpoint_io)

    assert observe(SafeTrainer, "ours") == observe(pl.Trainer, "stock")


def test_a_save_in_setup_or_through_a_replaced_plugin_is_synced(monkeypatch):
    class Model(Net):
        def setup(self, stage):
            self.trainer.save_checkpoint("early.ckpt", weights_only=True)

        def on_train_start(self):
            self.trainer.strategy.checkpoint_io = pl.plugins.TorchCheckpointIO()
            self.trainer.save_checkpoint("late.ckpt")

    synced = []
    monkeypatch.setattr(os, "fsync", synced.append)
    one_cpu(max_steps=1).fit(Model(), loader())
    assert len(synced) == 4  # Each file, and its folder.


def test_a_writer_that_the_script_has_patched_in_is_used(monkeypatch):
    monkeypatch.setattr(f"{TorchCheckpointIO.__module__}._atomic_save", lambda _, path: Path(path).write_text("mine"))
    fitted().save_checkpoint("model.ckpt")
    assert Path("model.ckpt").read_bytes() == b"mine"


def test_a_save_in_the_background_reads_the_weights_before_it_waits_for_the_disk(monkeypatch):
    def open_while_training_goes_on(path, mode, real=Path.open):
        model.ballast += 1
        return real(path, mode)

    model = with_ballast((trainer := fitted()).lightning_module)
    monkeypatch.setattr(Path, "open", open_while_training_goes_on)
    with ThreadPoolExecutor() as background:
        background.submit(trainer.save_checkpoint, "model.ckpt").result()
    assert model.ballast.all() and not torch.load("model.ckpt")["state_dict"]["ballast"].any()


def test_odd_targets_end_as_on_stock():
    def observe(trainer, folder):
        trainer.fit(Net(), loader())
        os.mkdir(folder)
        Path(folder, "elsewhere").write_text("old")
        Path(folder, "link").symlink_to("elsewhere")
        for name in ("link", "n" * 255):
            trainer.save_checkpoint(f"{folder}/{name}")
        trainer.save_checkpoint(f"file://{os.getcwd()}/{folder}/url")
        trainer.save_checkpoint(f"memory://{folder}/remote")
        with pytest.raises(TypeError, match="storage_options"):
            trainer.save_checkpoint(f"{folder}/never", storage_options={})
        is_remote = fsspec.filesystem("memory").exists(f"{folder}/remote")
        return listing(folder), Path(folder, "elsewhere").read_bytes(), is_remote

    assert observe(one_cpu(), "ours") == observe(pl.Trainer(max_steps=1, accelerator="cpu"), "stock")


class Kills:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_kill_leaves_the_old_file_and_the_next_save_tidies_up(cpu):
    def program():
        (trainer := fitted()).save_checkpoint("saved/last.ckpt")
        trainer.lightning_module.on_save_checkpoint = lambda checkpoint: checkpoint.update(last=Kills())
        trainer.save_checkpoint("saved/last.ckpt")

    assert cpu.run(program).code != 0 and len(os.listdir("saved")) == 2
    assert torch.load("saved/last.ckpt")["global_step"] == 1
    fitted().save_checkpoint("saved/next.ckpt")
    assert sorted(os.listdir("saved")) == ["last.ckpt", "next.ckpt"]


def test_the_temporary_files_of_other_jobs_stay(tmp_path):
    def fill(file):
        atomic_save.write(tmp_path / "second", lambda other: other.write(b"2"))
        file.write(b"1")

    (recent := tmp_path / ".lightning-safe-another-host.tmp").touch()
    (old := tmp_path / ".lightning-safe-a-dead-host.tmp").touch()
    os.utime(old, (0, 0))
    atomic_save.write(tmp_path / "first", fill)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        "first": b"1",
        "second": b"2",
        recent.name: b"",
    }


@pytest.mark.parametrize("kind", [KeyboardInterrupt, SystemExit, TimeoutError])
def test_what_a_signal_handler_raises_during_a_write_keeps_its_type(monkeypatch, kind):
    class Interrupted(io.FileIO):
        def write(self, data):
            if len(data) >= MEBIBYTE // 2:
                raise kind
            return super().write(data)

    with_ballast((trainer := fitted()).lightning_module)
    monkeypatch.setattr(Path, "open", lambda path, mode: io.BufferedWriter(Interrupted(path, mode)))
    with pytest.raises(kind) as raised:
        trainer.save_checkpoint("saved/model.ckpt")
    assert not os.listdir("saved") and not hasattr(raised.value, "__notes__")


def test_a_failed_write_is_raised_and_harms_nothing(cpu):
    def program():
        (trainer := fitted()).save_checkpoint("saved/last.ckpt")
        trainer.lightning_module.register_buffer("ballast", torch.zeros(2**20))
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, resource.RLIM_INFINITY))
        with pytest.raises(OSError) as caught:
            trainer.save_checkpoint("saved/last.ckpt")
        return caught.value.errno, notes(caught.value)

    number, note = cpu.run(program).healthy()
    assert number == errno.EFBIG and all(words in note for words in ("saved/last.ckpt", "4 MiB", "free space is"))
    assert os.listdir("saved") == ["last.ckpt"] and "ballast" not in torch.load("saved/last.ckpt")["state_dict"]


@pytest.mark.parametrize("is_quota", [False, True])
@pytest.mark.parametrize(
    "options", [dict(save_top_k=0, save_last=True, every_n_train_steps=8), dict(filename="last", save_top_k=1)]
)
def test_a_disk_with_room_for_one_file_and_a_half(monkeypatch, options, is_quota):
    small_disk(monkeypatch, 1.5, is_quota)
    for epochs, path in (2, None), (3, "saved/last.ckpt"), (4, None):
        saver = ModelCheckpoint("saved", enable_version_counter=epochs < 4, **options)
        saving(saver, max_epochs=epochs).fit(with_ballast(Net()), loader(), ckpt_path=path)
        assert os.listdir("saved") == ["last.ckpt"] and torch.load("saved/last.ckpt")["global_step"] == 8 * epochs


def test_files_with_changing_names_need_room_for_two(monkeypatch):
    small_disk(monkeypatch, 1.5)
    with findings_warned() as said, pytest.raises(OSError, match="No space"):
        saving().fit(with_ballast(Net()), loader())
    assert [finding.id for finding in said] == ["checkpoint-space"]


def test_a_new_file_takes_the_room_that_is_freed_while_it_is_written(monkeypatch, tmp_path):
    def fill(file):
        try:
            file.write(bytes(MEBIBYTE))
        finally:
            old.unlink(missing_ok=True)

    os.mkdir("saved"), (old := tmp_path / "saved/old").write_bytes(bytes(MEBIBYTE))
    small_disk(monkeypatch, 1.5)
    atomic_save.write(new := old.with_name("new"), fill)
    assert os.listdir("saved") == ["new"] and new.stat().st_size == MEBIBYTE


def test_a_file_that_cannot_fit_leaves_the_old_one(monkeypatch):
    small_disk(monkeypatch, 1.5)
    with_ballast((trainer := fitted()).lightning_module)
    trainer.save_checkpoint("saved/last.ckpt")
    with_ballast(trainer.lightning_module, 2)
    with pytest.raises(OSError, match="No space"):
        trainer.save_checkpoint("saved/last.ckpt")
    assert os.listdir("saved") == ["last.ckpt"]
    assert torch.load("saved/last.ckpt")["state_dict"]["ballast"].nbytes == MEBIBYTE


def test_a_share_that_has_no_locks_and_renames_no_open_file(monkeypatch, tmp_path):
    def replace(old, new, real=os.replace):
        if str(old) in [file.path for file in psutil.Process().open_files()]:
            raise refusal(errno.EBUSY)
        real(old, new)

    def fill(file):
        seen.append((tmp_path / "last").read_bytes() if (tmp_path / "last").exists() else None)
        file.write(b"%d" % len(seen))

    seen = []
    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.delattr(fcntl, "flock"), monkeypatch.delattr(fcntl, "lockf")
    for _ in range(2):
        atomic_save.write(tmp_path / "last", fill)
    assert seen == [None, b"1"] and os.listdir() == ["last"] and Path("last").read_bytes() == b"2"


@pytest.mark.parametrize("looks_first", [True, False])
def test_a_bucket_without_rename_delete_or_overwrite(monkeypatch, looks_first):
    def replace(old, new):
        raise refusal(errno.ENOENT if looks_first and not os.path.exists(old) else errno.ENOSYS)

    def unlink(path):
        raise refusal(errno.EPERM)

    def open_file(path, mode="r", *args, real=Path.open, **kwargs):
        if "r" not in mode and path.exists():
            raise refusal(errno.EPERM)
        return real(path, mode, *args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", replace), patch.setattr(os, "unlink", unlink)
        patch.setattr(Path, "open", open_file)
        saving(ModelCheckpoint("saved", "{step}", save_top_k=-1)).fit(Net(), loader())
    assert {path.name: torch.load(path)["global_step"] for path in Path("saved").iterdir()} == {
        "step=8.ckpt": 8,
        "step=16.ckpt": 16,
    }


def test_a_file_that_cannot_be_renamed_over_is_written_in_place(monkeypatch, tmp_path):
    def replace(old, new, real=os.replace):
        if os.path.exists(new):
            raise refusal(errno.EEXIST)
        real(old, new)

    monkeypatch.setattr(os, "replace", replace)
    for data in (b"1", b"2"):
        atomic_save.write(tmp_path / "last", lambda file, data=data: file.write(data))
    assert os.listdir() == ["last"] and Path("last").read_bytes() == b"2"


@pytest.mark.parametrize(("number", "is_lost"), [(errno.EIO, True), (errno.EPERM, False)])
def test_a_sync_that_fails(monkeypatch, tmp_path, number, is_lost):
    def fsync(descriptor):
        raise refusal(number)

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError) if is_lost else contextlib.nullcontext():
        atomic_save.write(tmp_path / "last", lambda file: file.write(b"1"))
    assert os.listdir() == ([] if is_lost else ["last"])


def test_a_folder_that_allows_more_than_it_says(monkeypatch, tmp_path):
    def unlink(path):
        raise refusal(errno.EPERM)

    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *_: False), patch.setattr(os, "unlink", unlink)
        assert folders.why_unwritable(tmp_path) is None


def test_a_read_only_folder(cpu):
    def program():
        saving().fit(Net(), loader())  # Late imports, while we may still read them.
        with tempfile.TemporaryDirectory() as folder:
            os.chmod(folder, 0o777), os.chdir(folder)
            if is_root := os.getuid() == 0:
                os.setresuid(65534, 65534, 0)
            os.mkdir("locked", 0o555), os.mkdir("one"), Path("one/last.ckpt").touch(), os.chmod("one", 0o555)
            with pytest.raises(LightningSafeError, match="Permission denied"):
                saving(ModelCheckpoint("locked/deeper")).fit(Net(), loader())
            with pytest.raises(PermissionError):
                fitted().save_checkpoint("locked/a.ckpt")
            saving(ModelCheckpoint("one", "last", enable_version_counter=False)).fit(Net(), loader())
            step = torch.load("one/last.ckpt")["global_step"]
            if is_root:
                os.setresuid(0, 0, 0)
        return step

    assert cpu.run(program).healthy() == 16


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_of_the_trainer_saves_its_own_model(duplicate):
    again = duplicate(trainer := fitted())
    torch.nn.init.zeros_(again.lightning_module.net.weight)
    again.save_checkpoint("copy.ckpt")
    assert not torch.load("copy.ckpt")["state_dict"]["net.weight"].any()
    assert list(inspect.signature(trainer.save_checkpoint).parameters)[:2] == ["filepath", "weights_only"]


@pytest.mark.parametrize("namespace", ["pytorch_lightning", "lightning.pytorch"])
def test_a_folder_that_cannot_be_made_stops_the_run_before_its_first_step(namespace):
    lightning = pytest.importorskip(namespace)
    Path("runs").touch()
    trainer = saving(lightning.callbacks.ModelCheckpoint("runs/saved"))
    with pytest.raises(LightningSafeError, match=r"checkpoint-unwritable.*runs/saved"):
        trainer.fit(type("Model", (Steps, lightning.LightningModule), {})(), loader())
    assert trainer.global_step == 0


class Elsewhere(ModelCheckpoint):
    def _save_checkpoint(self, trainer, filepath):
        trainer.save_checkpoint("elsewhere.ckpt")


@pytest.mark.parametrize(
    ("saver", "options", "flags"),
    [
        (ModelCheckpoint, dict(save_top_k=0), {}),
        (ModelCheckpoint, dict(every_n_epochs=0), {}),
        (ModelCheckpoint, dict(every_n_epochs=3), {}),
        (ModelCheckpoint, dict(every_n_epochs=2), dict(max_steps=5)),
        (ModelCheckpoint, dict(every_n_train_steps=9), dict(accumulate_grad_batches=2)),
        (ModelCheckpoint, {}, dict(fast_dev_run=True)),
        (Elsewhere, {}, {}),
    ],
)
def test_a_folder_that_is_never_written_is_no_fault(saver, options, flags):
    Path("runs").touch()
    for build in (pl.Trainer, functools.partial(SafeTrainer, ignore="checkpoint-never-due")):
        trainer = build(max_epochs=2, accelerator="cpu", callbacks=[saver("runs/saved", **options)], **flags)
        trainer.fit(Net(), loader())
        assert trainer.state.finished


def test_the_check_makes_no_folder():
    class Model(Net):
        def on_train_batch_start(self, *_):
            self.files = os.listdir()

    saving(max_epochs=1).fit(model := Model(), loader())
    assert model.files == [] and os.listdir() == ["saved"]


@pytest.mark.parametrize(
    ("top", "time", "ids"), [(-1, None, ["checkpoint-space"]), (1, None, []), (-1, {"hours": 1}, [])]
)
def test_the_space_for_every_epoch(top, time, ids):
    class Model(Net):
        def on_train_batch_start(self, *_):
            self.trainer.should_stop = True

    (model := Model()).register_buffer("ballast", torch.zeros(2**18))
    epochs = 2 * folders.free_space(Path.cwd()) // 2**20
    with findings_warned() as said:
        saving(ModelCheckpoint("saved", save_top_k=top), max_epochs=epochs, max_time=time).fit(model, loader())
    assert [finding.id for finding in said] == ids


@pytest.mark.parametrize(("keeps", "ids"), [(True, ["checkpoint-space"]), (False, [])])
def test_the_first_file_decides_where_the_model_edits_its_checkpoints(keeps, ids):
    class Model(Net):
        def on_save_checkpoint(self, checkpoint):
            self.trainer.should_stop = True
            keeps or checkpoint["state_dict"].pop("ballast")

    (model := Model()).register_buffer("ballast", torch.zeros(2**20))
    with findings_warned() as said:
        saving(ModelCheckpoint("saved", save_top_k=-1), max_epochs=shutil.disk_usage(".").free // 2**21).fit(
            model, loader()
        )
    assert [finding.id for finding in said] == ids


class WithFolder(Net):
    def __init__(self, data_dir):
        super().__init__()
        self.save_hyperparameters()


def test_a_hyperparameter_that_blocks_loading_is_named():
    with findings_warned() as said:
        saving().fit(WithFolder(Path("data")), loader())
    assert [finding.id for finding in said] == ["checkpoint-blocked"] * LOADS_WEIGHTS_ONLY
    assert all("the hyperparameter data_dir holds pathlib" in str(finding) for finding in said)


@pytest.mark.skipif(not LOADS_WEIGHTS_ONLY, reason="this Lightning loads any object")
def test_the_first_file_is_checked_too():
    class Model(Net):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["mine"] = [Path("data")]

    with findings_warned() as said:
        saving().fit(Model(), loader())
    assert [finding.id for finding in said] == ["checkpoint-blocked"] and "checkpoint['mine'][0]" in str(said[0])


@pytest.mark.skipif(not LOADS_WEIGHTS_ONLY, reason="this Lightning loads any object")
def test_hyperparameters_that_will_block_nothing():
    class Tidy(WithFolder):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["hyper_parameters"]["data_dir"] = "data"

    with findings_warned() as said:
        SafeTrainer(max_epochs=1, accelerator="cpu").fit(WithFolder({"sizes": (1, 2.0), "kind": torch.half}), loader())
        one_cpu().fit(WithFolder(Path("data")), loader())
        saving().fit(Tidy(Path("data")), loader())
        saving().fit(WithFolder(Path("data")), loader(), weights_only=False)
        with torch.serialization.safe_globals([type(Path())]):
            saving().fit(WithFolder(Path("data")), loader())
    assert said == []
