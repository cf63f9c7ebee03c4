"""Puts advice that is written for a Trainer into the words of the program's own loop."""

import functools
import re
import tomllib
from dataclasses import replace
from pathlib import Path

from lightning_safe.core.reporting import Reporter
from lightning_safe.findings import Finding

OF_TRAINER = re.compile(r"\bTrainer\b|\btrainer\.\w|\bself\.log\(|LightningModule|configure_opt|manual_backward|_step`")


@functools.cache
def phrases() -> dict[str, str]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def _reworded(text: str) -> str:
    return functools.reduce(lambda text, pair: text.replace(*pair), phrases().items(), text)


class LoopReporter(Reporter):
    def reword(self, finding: Finding) -> Finding:
        """Replaces the known phrases, and leaves out any other sentence of the fix that is about a Trainer."""
        sentences = re.split(r"(?<=\.) (?=[A-Z])", _reworded(finding.fix))
        return replace(
            finding,
            message=_reworded(finding.message),
            evidence=_reworded(finding.evidence),
            details=tuple(map(_reworded, finding.details)),
            fix=" ".join(sentence for sentence in sentences if not OF_TRAINER.search(sentence)),
        )
