"""Say whether this machine can train, and if not, why."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lightning_safe.cli import UsageError, probes
from lightning_safe.cli.output import say, say_finding, say_json
from lightning_safe.core import catalogue
from lightning_safe.core.signatures import recognise
from lightning_safe.findings import Finding, name_ending
from lightning_safe.records.privacy import without_secrets

_SHOWN = (
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTORCH_CUDA_ALLOC_CONF"),
    *("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE", "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "PJRT_DEVICE"),
)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="write JSON")
    parser.add_argument("--cudnn", action="store_true", help="also try a cuDNN convolution on each GPU")
    parser.add_argument("--timeout", type=float, default=60, metavar="SECONDS", help="for each probe (default: 60)")


def main(options: argparse.Namespace) -> int:
    if not options.timeout > 0:
        raise UsageError("--timeout needs a positive number of seconds")
    with tempfile.TemporaryDirectory() as folder:
        visit = _Visit(Path(folder), options.timeout)
        facts = visit.probe("environment", ["environment"])
        working = []
        for index in map(str, range(facts.get("usable_gpus", 0))):
            visit.probe(f"warm-up on cuda:{index}", ["gpu", index, *["cudnn"] * options.cudnn])
            if visit.checks[-1]["ok"]:
                working.append(index)
        if facts.get("mps"):
            visit.probe("warm-up on mps", ["mps"])
        if facts:
            # NCCL asks NVML about every GPU, so with a lost one it would only fail for the same reason.
            backend = "nccl" if len(working) > 1 and not facts["lost_gpus"] and sys.platform == "linux" else "gloo"
            ranks = (["all_reduce", backend, rank, folder, *working] for rank in "01")
            visit.probe(f"two-rank all-reduce ({backend})", *ranks)
    # Few variables are listed, but a probe's output may hold any.
    report = without_secrets(
        {
            "ok": not visit.findings,
            "versions": probes.versions(),
            "variables": {name: os.environ[name] for name in _SHOWN if name in os.environ},
            "environment": facts,
            "checks": visit.checks,
            "findings": [asdict(finding) for finding in dict.fromkeys(visit.findings)],
        }
    )
    say_json(report) if options.json else _show(report)
    return int(not report["ok"])


class _Visit:
    """Runs probes in child processes, so that a crash or a hang is a finding and not the end of the report."""

    def __init__(self, folder: Path, timeout: float) -> None:
        self.folder = folder
        self.timeout = timeout
        self.checks: list[dict[str, Any]] = []
        self.findings: list[Finding] = []

    def probe(self, name: str, *commands: Sequence[str]) -> dict[str, Any]:
        """Runs the commands side by side, and returns the facts from the first."""
        print(f"checking: {name} ...", end=" ", file=sys.stderr, flush=True)
        started = time.monotonic()
        outputs = [self.folder / f"{len(self.checks)}-{number}.json" for number in range(len(commands))]
        codes = self._run(commands, outputs)
        if failed := [
            (code is None, number) for number, code in enumerate(codes) if code or not outputs[number].exists()
        ]:
            number = min(failed)[1]
            facts, findings = {}, [self._failure(name, codes[number], outputs[number].with_suffix(".log"))]
        else:
            results = [json.loads(output.read_text()) for output in outputs]
            facts = results[0]["facts"]
            findings = [Finding.from_dict(fields) for result in results for fields in result["findings"]]
        seconds = round(time.monotonic() - started, 1)
        print(f"{'FAILED' if findings else 'ok'} ({seconds} s)", file=sys.stderr, flush=True)
        self.checks.append({"name": name, "ok": not findings, "seconds": seconds, "dtypes": facts.get("dtypes", [])})
        self.findings += findings
        return facts

    def _run(self, commands: Sequence[Sequence[str]], outputs: Sequence[Path]) -> list[int | None]:
        """Runs the commands and returns their exit codes, with ``None`` for one that had to be ended."""
        processes: list[subprocess.Popen[bytes]] = []
        deadline = time.monotonic() + self.timeout
        try:
            for command, output in zip(commands, outputs, strict=True):
                with output.with_suffix(".log").open("wb") as log:
                    words = [sys.executable, "-P", "-c", "from lightning_safe.cli.probes import main; main()"]
                    processes.append(
                        subprocess.Popen([*words, output, *command], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
                    )
            while None in (codes := [p.poll() for p in processes]) and not any(codes) and time.monotonic() < deadline:
                time.sleep(0.05)
            return codes
        finally:
            for process in processes:
                process.kill()  # Not waited for: a process that is stuck in the driver may never end.

    def _failure(self, name: str, code: int | None, log: Path) -> Finding:
        output = log.read_text(errors="replace")[-20_000:]
        what = f"did not finish within {self.timeout:g} s" if code is None else name_ending(code)
        known = min(recognise(output), key=lambda signature: signature.role, default=None)
        entry = catalogue.entries()[known.causes[0][0] if known else "probe-failed"]
        return Finding(
            "probe-failed",
            f"the probe '{name}' {what}.",
            details=tuple(line[:300] for line in output.strip().splitlines()[-4:]),
            evidence=f"likely {entry.id}: {entry.cause}" if known else "",
            fix=entry.fix,
        )


def _show(report: dict[str, Any]) -> None:
    found = report["environment"]
    cuda = {name: found.get(name) or "none" for name in ("cuda", "driver")} if found else {}
    sections = {
        "Versions": [f"{name}: {version}" for name, version in {**report["versions"], **cuda}.items()],
        "Devices": [", ".join(f"{k} {v}" for k, v in gpu.items() if v is not None) for gpu in found.get("gpus", [])]
        + ([f"torch sees {found['usable_gpus']} GPU(s)"] if found else []),
        "Libraries loaded": found.get("libraries", []),
        "Variables": [f"{name}={value!r}" for name, value in report["variables"].items()],
        "Checks": [
            f"{'ok    ' if c['ok'] else 'FAILED'} {c['name']} {' '.join(c['dtypes'])}" for c in report["checks"]
        ],
    }
    for title, lines in sections.items():
        if lines:
            say(title, bold=True)
        for line in lines:
            say(line.rstrip(), indent=2)
    for fields in report["findings"]:
        say()
        say_finding(Finding.from_dict(fields))
    say()
    where = "" if found.get("usable_gpus") or found.get("mps") else " on the CPU"
    say(
        f"This machine can train{where}." if report["ok"] else f"{len(report['findings'])} problem(s) found.", bold=True
    )
