import pickle
import re
import runpy
import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_safe import ArgumentError, Finding, LightningSafeError
from lightning_safe.core import catalogue
from lightning_safe.core.reporting import Reporter
from lightning_safe.core.signatures import signatures
from lightning_safe.findings import name_ranks
from tests.support.models import findings_warned
from tests.support.programs import ROOT

STALL = Finding("stall", "slow", where="a.py:1", fix="wait", details=("rank 0: busy",))


def test_how_it_is_shown():
    assert str(STALL) == "lightning-safe[stall]: slow\n  rank 0: busy\n  where: a.py:1\n  fix: wait"


@given(st.text(), st.text())
def test_users_text_cannot_break_the_paragraph_or_drive_the_terminal(message, detail):
    lines = str(Finding("stall", message, details=(detail,))).splitlines()
    assert len(lines) <= 2 and all(line.strip() and line.isprintable() for line in lines)


def test_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(ArgumentError(STALL, STALL)))
    assert type(error) is ArgumentError and error.findings == (STALL, STALL)


def test_a_finding_is_said_once_and_by_the_leader_only():
    with findings_warned() as said:
        for reporter in (leader := Reporter()), leader, Reporter(leader=False):
            reporter.warn(STALL)
    assert said == [STALL]


def test_an_id_can_be_silenced(monkeypatch):
    with pytest.raises(LightningSafeError):
        Reporter(["deadlock"]).stop(STALL)
    monkeypatch.setenv("LIGHTNING_SAFE_IGNORE", "deadlock, stall")
    Reporter().stop(STALL)
    Reporter().annotate(error := ValueError(), [STALL])
    assert not hasattr(error, "__notes__")


@pytest.mark.parametrize(
    ("ranks", "words"),
    [
        ([3], "rank 3"),
        ([5, 0, 1, 2], "ranks 0-2 and 5"),
        (range(0, 40, 2), "20 ranks (0, 2, 4, 6, 8, 10, 12, 14, ...)"),
    ],
)
def test_ranks_are_named_briefly(ranks, words):
    assert name_ranks(ranks) == words


def test_the_catalogue_has_exactly_the_ids_that_we_use():
    source = "\n".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    made = set(re.findall(r'(?:Finding|refuse)\(\s*"([a-z0-9-]+)"', source))
    explained = {cause for signature in signatures() for cause, _ in signature.causes}
    assert made | explained <= set(catalogue.entries())
    assert [name for name in catalogue.entries() if name not in explained and f'"{name}"' not in source] == []


def test_the_docs_have_the_whole_catalogue():
    page = runpy.run_path(str(ROOT / "docs/write_findings.py"))["page"]()
    assert (ROOT / "docs/findings.md").read_text() == page, "run: python docs/write_findings.py"
    assert all(f"### {name}\n" in page for name in catalogue.entries())


def test_no_id_has_two_entries():
    """The later one would replace the other without a word."""
    files = Path(catalogue.__file__).parents[1].rglob("*.findings.toml")
    ids = [name for file in files for topic in tomllib.loads(file.read_text()).values() for name in topic]
    assert sorted(ids) == sorted(catalogue.entries())
