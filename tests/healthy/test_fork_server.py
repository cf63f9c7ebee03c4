from pathlib import Path

import pytest

from tests.support.programs import run_commands


@pytest.mark.slow
def test_workers_from_a_fork_server_train_resume_and_stop_as_forked_ones_do():
    [outcome] = run_commands([Path(__file__).with_name("fork_server_script.py")])
    outcome.healthy()
