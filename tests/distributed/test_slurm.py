"""Batch jobs on a real SLURM."""

import json
from pathlib import Path

import pytest

from tests.support import slurm
from tests.support.programs import LIMIT, wait_for, write_script

pytestmark = pytest.mark.slurm

SCRIPT = """
    import signal, sys
    from pathlib import Path
    from tests.support.models import *
    from tests.support.programs import wait_for
    from tests.support.spies import impatient, say

    class Model(Net):
        def training_step(self, batch, batch_idx):
            if self.global_step == 2:
                {code}
            return self.loss(batch)

    impatient()
    (trainer := ddp(devices=1, num_nodes=2)).fit(Model(), loader())
    say(f"trained {{trainer.global_step}} steps")
"""


@pytest.fixture(scope="module")
def cluster():
    with slurm.cluster() as running:
        yield running


@pytest.fixture(autouse=True)
def _ends_its_job(cluster):
    yield
    cluster.call("scancel", "--signal=KILL", "--full", "--partition=all")


def script(code="pass"):
    return write_script(SCRIPT.format(code=code))


WITHOUT_STEP = 'sh -c \'unset $(env | grep -oE "^SLURM_(STEP|SRUN|LAUNCH)[A-Z_]*"); exec "$@"\' container'


@pytest.mark.parametrize("container", ["", WITHOUT_STEP], ids=["plain", "with the step's variables hidden"])
def test_a_healthy_job(cluster, container):
    outcome = cluster.run(f"srun {container} python {script()}")
    assert outcome.healthy() is None and outcome.output.count("trained 8 steps") == 2


def test_a_batch_script_without_srun_is_proved_by_its_ancestors(cluster):
    assert "confirmed" in cluster.run(f"python {script()}").stopped_with("slurm-without-srun")


def test_a_late_node_tells_rank_0s_error(cluster):
    late = 'wait_for(lambda: "KeyError" in Path("job.log").read_text()) if self.global_rank else {}["score"]'
    outcome = cluster.run(f"srun python {script(late)}")
    assert outcome.code and len(outcome.findings("rank-failed")) == 2, outcome
    assert all("rank 0 failed first, with KeyError" in finding for finding in outcome.findings("rank-failed"))


@pytest.mark.parametrize("name", ["TERM", "USR1"])
def test_scancel_among_ranks_that_are_out_of_step(cluster, name):
    # Rank 1 goes on into backward, where no handler can run.
    hook = "self.net.weight.register_post_accumulate_grad_hook(lambda _: Path('in backward').touch())"
    code = f'Path(f"at step {{self.global_rank}}").touch(); {hook} if self.global_rank else signal.pause()'
    job = cluster.submit(f"LIGHTNING_SAFE_DISABLE=save-on-signal srun python {script(code)}")
    assert wait_for(lambda: Path("at step 0").exists() and Path("in backward").exists(), LIMIT), slurm.log()
    looks = slurm.log().count("rank 1 looked")
    assert wait_for(lambda: slurm.log().count("rank 1 looked") > looks + 1, LIMIT)
    cluster.call("scancel", f"--signal={name}", f"{job}.0")
    outcome = cluster.outcome(job)
    assert outcome.code and set(outcome.ids) == {"signal-out-of-step"}, outcome
    assert f"SIG{name} reached rank 0" in outcome.findings("signal-out-of-step")[0]


REQUEUED = """
    import json, signal
    from pathlib import Path
    from pytorch_lightning.callbacks import LambdaCallback
    from tests.support.models import os, weights
    from tests.support.resumable import fit

    def hold(trainer, *_):
        if trainer.global_step == 2 and not trainer.ckpt_path and trainer.is_global_zero:
            Path("held").touch()
            signal.pause()

    flags = dict(devices=1, num_nodes=2, strategy="ddp")
    resumed = fit(True, callbacks=LambdaCallback(on_train_batch_start=hold), default_root_dir="requeued", **flags)
    whole = fit(False, default_root_dir="whole", **flags)
    if resumed.global_rank == 0:
        Path("result").write_text(json.dumps([len(resumed.steps), weights(resumed) == weights(whole)]))
"""


def test_the_requeue_signal_saves_and_the_job_comes_back_to_the_same_weights(cluster):
    job = cluster.submit(f"srun python {write_script(REQUEUED)}")
    assert wait_for(Path("held").exists, LIMIT), slurm.log()
    cluster.call("scancel", "--signal=USR1", f"{job}.0")
    outcome = cluster.outcome(job)
    steps, is_same = json.loads(Path("result").read_text())
    assert outcome.code == 0 and "SIGUSR1 stopped the run" in outcome.finding("stopped-by-signal")
    assert steps <= 3 and is_same


FAILS = """
    import json
    from pathlib import Path
    from tests.support.models import os, weights
    from tests.support.recovery import fault
    from tests.support.resumable import fit

    flags = dict(devices=1, num_nodes=2, strategy="ddp")
    os.environ["LOCAL_RANK"] = os.environ["SLURM_PROCID"]
    resumed = fit(True, callbacks=fault("on_before_backward", 3, on_rank=1), **flags)
    whole = fit(False, default_root_dir="whole", **flags)
    if resumed.global_rank == 0:
        Path("result").write_text(json.dumps([len(resumed.steps), weights(resumed) == weights(whole)]))
"""


def test_a_job_that_fails_and_is_requeued_goes_on_unasked(cluster):
    outcome = cluster.run(f"srun python {write_script(FAILS)} || scontrol requeue $SLURM_JOB_ID")
    assert "last-failure-3" in outcome.findings("save-on-failure")[0], outcome
    assert json.loads(Path("result").read_text()) == [3, True]
