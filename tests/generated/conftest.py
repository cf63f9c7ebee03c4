from collections import Counter

import pytest

from tests.support.programs import Server


@pytest.fixture(scope="package")
def servers():
    """A fork server that never imports us, and one that does. Both have no GPU."""
    variables = dict(CUDA_VISIBLE_DEVICES="", TESTS_ONE_AT_A_TIME=1, TESTS_PRELOAD="tests.generated.warm_up")
    stock, ours = Server(TESTS_STOCK=1, **variables), Server(**variables)
    yield stock, ours
    stock.close()
    ours.close()


def pytest_terminal_summary(terminalreporter):
    """Prints how the programs' resumes came out, and how many programs failed each check."""
    reports = [report for outcome in ("passed", "failed") for report in terminalreporter.getreports(outcome)]
    tally = Counter(value for report in reports for name, value in report.user_properties if name == "generated")
    if tally:
        terminalreporter.section("generated programs")
        for result, number in sorted(tally.items()):
            terminalreporter.line(f"{number:5} {result}")
