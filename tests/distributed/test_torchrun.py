"""Real torchrun agents on loopback."""

import pytest

from lightning_safe.distributed.rendezvous import Rendezvous, loopback_across_hosts
from tests.support.programs import free_port, run_commands, write_script

TORCHRUN = ["-m", "torch.distributed.run", "--local-addr=127.0.0.1"]

KILLED = """
    import signal
    from tests.support.models import *

    class Model(Net):
        def training_step(self, batch, batch_idx):
            if (self.global_step, self.global_rank) == (2, 1):
                os.kill(os.getpid(), signal.SIGKILL)
            return self.loss(batch)

    ddp().fit(Model(), loader())
"""


@pytest.mark.slow
def test_a_killed_rank_is_named_though_the_agent_sends_sigterm_to_the_others():
    place = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    [outcome] = run_commands([*TORCHRUN, *place, "--nproc-per-node=2", write_script(KILLED)])
    assert outcome.code and {finding.split()[2] for finding in outcome.findings("rank-failed")} == {"1"}, outcome


RESTARTED = """
    from pathlib import Path
    from tests.support.models import *
    from tests.support.programs import wait_for
    from tests.support.spies import spy, timeouts, watchdog

    is_first_attempt = not Path("failed").exists()

    class Model(Net):
        def on_train_epoch_end(self):
            if is_first_attempt and self.global_rank == 1:
                Path("failed").touch()
                raise ValueError("a fault that passes")
            if not is_first_attempt and self.global_rank == 1:
                assert wait_for(Path("looked").exists)
            self.trainer.strategy.barrier()

    def note(dog, _):
        if not is_first_attempt and dog.peers.rank == 0 and dog._idle.ticks > 4:
            Path("looked").touch()

    timeouts.IDLE = 0.5
    spy(watchdog.Watchdog, "look", note)
    (trainer := ddp(devices=1, num_nodes=2, max_epochs=1, enable_checkpointing=True)).fit(Model(), loader())
    print("trained in the second attempt, from", Path(trainer.ckpt_path).name)
"""


@pytest.mark.slow
def test_two_agents_restart_and_connect_and_the_second_attempt_goes_on():
    rendezvous = "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=tests"
    agent = [*TORCHRUN, *rendezvous, "--nnodes=2", "--max-restarts=3", write_script(RESTARTED)]
    outcomes = run_commands(agent, agent)
    assert [outcome.code for outcome in outcomes] == [0, 0], outcomes[0]
    assert "a fault that passes" in outcomes[0].output and outcomes[0].output.count("from last-failure-4.ckpt") == 2


@pytest.mark.parametrize(("address", "ids"), [("10.0.0.1", ["gloo-loopback"]), ("127.0.0.1", []), ("localhost", [])])
def test_agents_that_meet_on_one_machine_are_not_told_to_change_their_interface(address, ids):
    error = RuntimeError("Gloo connectFullMesh failed with Connection refused, remote=[127.0.0.1]:41237")
    meeting = Rendezvous(address, 29500, rank=0, local_rank=0, world_size=2, nodes=2)
    assert [finding.id for finding in loopback_across_hosts(meeting, error)] == ids
