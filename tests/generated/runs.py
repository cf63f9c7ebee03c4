"""Runs a program to its end, stops it and resumes it, each in a process of its own."""

import contextlib
import functools
import shutil
from dataclasses import dataclass
from pathlib import Path

from tests.generated import one_run
from tests.generated.kinds.stops import AS_KILLED
from tests.generated.script import Interruption
from tests.support.programs import Outcome


@dataclass
class Run:
    """What each rank did, what the user saw, and the files that were in the folder afterwards."""

    ranks: list[one_run.Rank]
    outcome: Outcome
    files: dict[str, bytes]

    @property
    def findings(self):
        return [text for name in dict.fromkeys(self.outcome.ids) for text in self.outcome.findings(name)]

    @property
    def ending(self):
        return next((rank.ending for rank in self.ranks if rank.ending), None)


def _files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


class Runs:
    """The runs of one program, on stock or with us. Each is made when it is first asked for.

    Args:
        reference: The runs whose uninterrupted one places the interruption. By default, these.
    """

    def __init__(self, program, server, folder, safe, reference=None):
        self.program, self.server, self.folder, self.safe = program, server, Path(folder).absolute(), safe
        self.reference = reference

    @functools.cached_property
    def interruption(self):
        steps = (self.reference or self).uninterrupted.ranks[0].steps
        batch = 1 + int(self.program.moment * (len(steps) - 1))
        return Interruption(batch, steps[batch].epoch, steps[batch].global_step)

    @functools.cached_property
    def uninterrupted(self):
        if self.reference and "killed" in self.program.traits:
            return self.stopped
        return self._run("uninterrupted")

    @functools.cached_property
    def stopped(self):
        return self._run("job", interruption=self.interruption)

    @functools.cached_property
    def files_at_the_stop(self):
        """Leaves the job's folder as the stop did, and returns its files."""
        job, files = self.folder / "job", self.stopped.files
        if (as_killed := (job / AS_KILLED).resolve()).exists():
            shutil.rmtree(job)
            files = _files_in(as_killed.rename(job))
        return files

    @functools.cached_property
    def resumed(self):
        _ = self.files_at_the_stop
        return self._run("job", resuming=True)

    def history(self, rank):
        """Returns the steps that went into the resumed run's weights: those that were saved, then its own."""
        before, after = self.stopped.ranks[rank], self.resumed.ranks[rank]
        saved = after.steps[0].global_step if after.steps else after.global_step
        return [step for step in before.steps if step.global_step < saved] + after.steps

    def _run(self, name, **how):
        (folder := self.folder / name).mkdir(parents=True, exist_ok=True)
        program = functools.partial(one_run.run, self.program, self.safe, **how)
        with contextlib.chdir(folder):
            outcomes = (
                self.server.run_ranks(program) if "two-ranks" in self.program.traits else [self.server.run(program)]
            )
        assert all(outcome.value for outcome in outcomes), f"{self.program}\n{outcomes[0]!r}"
        return Run([outcome.value for outcome in outcomes], outcomes[0], _files_in(folder))
