import os
from collections.abc import Iterable

from lightning_safe.core.builtin import BuiltinCheck
from lightning_safe.core.facts import BuiltinRun, RankFacts
from lightning_safe.distributed import rendezvous, slurm
from lightning_safe.distributed.children import exit_with
from lightning_safe.errors.failure import Failure
from lightning_safe.findings import Finding, LightningSafeError


class RendezvousCheck(BuiltinCheck):
    """Stops for a port, a rank or SLURM settings that cannot work, and reports ranks that do not arrive."""

    name = "rendezvous"
    needs = (RankFacts,)

    @classmethod
    def applies(cls, run: BuiltinRun) -> bool:
        return (run.world_size > 1 or run.rank != 0) and run.device.type != "xla"

    def before_rendezvous(self) -> None:
        meeting, seconds = self.run.rendezvous, self.run.stall_seconds
        self.run.report.stop(*rendezvous.impossible_rank(meeting))
        if meeting.launcher == "SLURMEnvironment" and self.run.report.wants("slurm-without-srun"):
            self.run.report.stop(*self.patches.enter(slurm.looking_for_srun(os.environ, meeting, seconds)))
        started = self.run.children.processes if self.run.children is not None else {}
        pids = {rank: process.pid for rank, process in started.items()}
        self.patches.enter(rendezvous.watching_arrivals(meeting, seconds, self._warn, pids))

    def after_rendezvous(self) -> None:
        self.patches.remove()

    def explain(self, failure: Failure) -> Iterable[Finding]:
        in_rendezvous = any(line.function == "init_process_group" for line in failure.lines)
        is_suspect = in_rendezvous and "port-in-use" in failure.suspects
        if is_suspect:
            return rendezvous.port_in_use(self.run.rendezvous.port)
        return rendezvous.loopback_across_hosts(self.run.rendezvous, failure.error)

    def _warn(self, finding: Finding) -> None:
        try:
            self.run.report.warn_from_this_rank(finding)
        except LightningSafeError:  # The user has asked to stop on it, and torch's wait cannot be made to raise.
            exit_with([finding], self.run.children)
