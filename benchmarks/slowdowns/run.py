"""Whether `lightning_safe report` names the slowdown planted in each program, and leaves the healthy ones alone.

A program's docstring gives its kind and the phase that loses the time. A right report names the `Setting` of that
docstring or, where there is none, the line marked `# planted`. The programs were written before the report's rules.
"""

import argparse
import ast
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

PROGRAMS = Path(__file__).resolve().parent / "programs"
LIMIT = 180
# TraceML looks at steps alone, so none of its verdicts stands for the phase "setup".
VERDICTS = {"input": "INPUT-BOUND", "step": "COMPUTE-BOUND", "loop": "RESIDUAL-HEAVY", "rank": "STRAGGLER"}


class Program:
    def __init__(self, path):
        source = path.read_text()
        fields = dict(re.findall(r"^(\w+): (.+)$", ast.get_docstring(ast.parse(source)), re.MULTILINE))
        lines = [f"{path.name}:{n}" for n, line in enumerate(source.splitlines(), 1) if line.endswith("# planted")]
        self.path, self.kind, self.phase = path, fields["Kind"], fields.get("Phase")
        self.ranks, self.healthy = fields.get("Ranks", "1"), self.kind == "healthy"
        if not self.healthy:
            (self.answer,) = [fields["Setting"]] if "Setting" in fields else lines

    def named_in(self, text):
        return bool(re.search(rf"\b{re.escape(self.answer)}\b", text))


def call(folder, *command, stock=False):
    env = {**os.environ, "LIGHTNING_SAFE_HOME": str(folder / "home"), "STOCK_TRAINER": "1" if stock else ""}
    with psutil.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        try:
            out, err = job.communicate(timeout=LIMIT)
        except subprocess.TimeoutExpired:
            for process in [job, *job.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            raise ChildProcessError(f"no end within {LIMIT} s") from None
    if job.returncode:
        raise ChildProcessError(err[-2000:] or out[-2000:])
    return out


def stock(program, folder, _):
    call(folder, sys.executable, program.path.name, stock=True)
    return {}, ""


def ours(program, folder, _):
    launched = time.time()
    call(folder, sys.executable, program.path.name)
    wall = json.loads((folder / "fit.json").read_text())["end"] - launched
    command = [sys.executable, "-m", "lightning_safe", "report"]
    text, runs = call(folder, *command), json.loads(call(folder, *command, "--json"))["runs"]
    covered = sum(seconds for run in runs for key, seconds in run["seconds"].items() if key != "other")
    result = {"No cause": not runs[-1]["causes"]} if program.healthy else {"Named": program.named_in(text)}
    return {**result, "Covered": f"{covered / wall:.1%}"}, text


def traceml(program, folder, python):
    command = [python, "-c", "from traceml_ai.launcher.cli import main; main()", "run", program.path.name]
    call(folder, *command, "--mode=summary", f"--nproc-per-node={program.ranks}", stock=True)
    text = "".join(path.read_text() for path in folder.glob("logs/*/final_summary.txt"))
    verdict = match[1] if (match := re.search(r"Verdict: (.+?)(?:  |$)", text, re.MULTILINE)) else "none"
    if program.healthy:
        return {"Verdict": verdict}, text
    right = program.phase in VERDICTS and VERDICTS[program.phase] in verdict
    return {"Named": program.named_in(text), "Right phase": right, "Verdict": verdict}, text


def measure(program, tool, args):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for path in (program.path, PROGRAMS / "common.py"):
            shutil.copy(path, folder)
        try:
            row, text = tool(program, folder, args.traceml)
        except ChildProcessError as error:
            print(f"{program.path.name} failed: {error}", file=sys.stderr)
            return {"Fit": "failed"}
        if args.verbose:
            print(f"\n{text}")
        fit = json.loads((folder / "fit.json").read_text())
        return {**row, "Fit": f"{fit['end'] - fit['start']:.1f} s"}


def main():
    known = {path.stem: path for path in sorted(PROGRAMS.glob("*.py")) if path.stem != "common"}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the programs to run (default: all)")
    parser.add_argument("-v", "--verbose", action="store_true", help="print each report")
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--stock", action="store_true", help="only time each fit, on a stock Trainer")
    group.add_argument("--traceml", metavar="PYTHON", type=os.path.abspath, help="score this Python's traceml-ai")
    args = parser.parse_args()
    if unknown := set(args.names) - set(known):
        parser.error(f"no such program: {', '.join(sorted(unknown))}")
    if args.traceml:
        tool, columns = traceml, ["Named", "Right phase", "Verdict"]
    else:
        tool, columns = (stock, []) if args.stock else (ours, ["Named", "No cause", "Covered"])

    programs, rows = [Program(known[name]) for name in args.names or known], []
    print("| " + " | ".join(["Program", "Kind", "Fit", *columns]) + " |\n" + "|---" * (3 + len(columns)) + "|")
    for program in programs:
        rows.append(measure(program, tool, args))
        cells = [rows[-1].get(column, "") for column in ["Fit", *columns]]
        cells = [{True: "yes", False: "no"}.get(cell, cell) for cell in cells]
        print("| " + " | ".join([program.path.stem, program.kind, *cells]) + " |", flush=True)
    print()
    healthy = sum(program.healthy for program in programs)
    totals = {"Named": len(rows) - healthy, "Right phase": len(rows) - healthy, "No cause": healthy}
    for column, total in totals.items():
        if column in columns:
            print(f"{column}: {sum(row.get(column, False) for row in rows)} of {total}")
    return any(row["Fit"] == "failed" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
