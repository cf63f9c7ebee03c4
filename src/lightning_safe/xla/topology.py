"""Corrects the variables that tell a TPU's workers about each other. torch-xla fills in only those not preset."""

from collections.abc import Iterator, Mapping

from lightning_safe.findings import Finding

REPAIR = "tpu-topology"
ADDRESSES = "TPU_PROCESS_ADDRESSES"
_TASK = "CLOUD_TPU_TASK_ID"
_HOST = "TPU_WORKER_ID"


def corrections(variables: Mapping[str, str], processes: int) -> dict[str, str | None]:
    """Takes away presets that cannot hold for this many workers, as Kaggle's, which describe a single process."""
    changes: dict[str, str | None] = {}
    if processes > 1:
        if ADDRESSES in variables and len(variables[ADDRESSES].split(",")) % processes:
            changes[ADDRESSES] = None
        if _TASK in variables:
            # Every worker would be the same task. torch-xla also reads the number as the host's, so that is kept.
            changes |= {_TASK: None, _HOST: variables[_TASK]}
    return changes


def address_problems(variables: Mapping[str, str], processes: int, repaired: bool) -> Iterator[Finding]:
    """Reports a list of addresses that does not fit the workers.

    A list that somebody wrote is not replaced in silence. "local" comes with the machine's image.
    """
    if ADDRESSES in corrections(variables, processes) and not (repaired and variables[ADDRESSES] == "local"):
        preset = variables[ADDRESSES]
        yield Finding(
            "tpu-addresses",
            f"{ADDRESSES}={preset!r} lists {len(preset.split(','))} address(es), but this host starts {processes} "
            f"processes.{' They get the list that torch-xla makes instead.' if repaired else ''}",
            fix=f'list one for each process of each host, or remove it before fit: os.environ.pop("{ADDRESSES}").',
        )
