"""Preprocessing beside Megatron's two tools: whole processes, CPU time summed over all of them.

    python benchmarks/preprocess.py CORPUS.jsonl MEGATRON_LM_CHECKOUT [--peer-python PYTHON]

The peers need transformers and gigatoken, which hold tokenizers at 0.23; so to measure ours with tokenizers 1.0,
give the peers another environment's Python.
"""

import argparse
import filecmp
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import megatron_ext
from megatron_ext.preprocess.tokenize import files as tokenizer_files

BARE = Path(__file__).with_name("bare_preprocess.py")
PAIR = ("corpus_text_document.bin", "corpus_text_document.idx")
RUNS_IN_A_ROUND = 5


class Cost(NamedTuple):
    cpu: float
    wall: float
    megabytes: float  # of the largest process

    def __str__(self) -> str:
        return f"{self.cpu:6.2f} CPU s, {self.wall:6.2f} s, {self.megabytes:5.0f} MB"


def measure(command: list[object], checkout: Path | None = None) -> Cost:
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        environment = {**os.environ, "PYTHONPATH": str(checkout or "")}
        process = subprocess.Popen([str(word) for word in command], stdout=log, stderr=log, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()[-3000:]}")
    return Cost(usage.ru_utime + usage.ru_stime, time.perf_counter() - started, usage.ru_maxrss / 1024)


# Runs our command, and notes the CPU time of its first process whenever that starts a worker or sees one end.
TIMED_PARENT = """
import os, pathlib, sys, time
from megatron_ext.cli import main
marks = []
os.register_at_fork(before=lambda: marks.append(time.process_time()))
wait = os.waitpid
os.waitpid = lambda *arguments: (wait(*arguments), marks.append(time.process_time()))[0]
main(sys.argv[2:])
pathlib.Path(sys.argv[1]).write_text(f"{marks[0]} {marks[-1]}")
"""


def print_serial_share(arguments: list[object]) -> None:
    """The first process is the only serial part: it starts up, and then hands out tasks and leads the join."""
    start_ups, shares, totals = [], [], []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as scratch:
            marks = Path(scratch, "marks")
            command = [sys.executable, "-c", TIMED_PARENT, marks, "preprocess", "--output-prefix", f"{scratch}/ours"]
            total = measure([*command, *arguments]).cpu
            start_up, end = map(float, marks.read_text().split())
        start_ups.append(start_up)
        shares.append((end - start_up) / total)
        totals.append(total)
    start_up, share, total = map(statistics.median, (start_ups, shares, totals))
    print(f"  serial: {share:.1%} of {total:.1f} CPU s, after a start-up of {start_up:.2f} s ({start_up / total:.1%})")


class Job(NamedTuple):
    """A command, and the folder into which it writes."""

    name: str
    command: list[object]
    output: Path
    checkout: Path | None = None

    def run(self) -> Cost:
        shutil.rmtree(self.output, ignore_errors=True)
        self.output.mkdir()
        return measure(self.command, self.checkout)


def median_costs(peer: Job, ours: list[Job], rounds: int) -> list[Cost]:
    """The jobs take turns, since a shared machine's speed drifts within seconds. The peer's cost comes first."""
    costs: dict[Path, list[Cost]] = {job.output: [] for job in [peer, *ours]}
    for _ in range(rounds):
        for job in [peer, *ours * RUNS_IN_A_ROUND]:
            costs[job.output].append(job.run())
    return [Cost(*map(statistics.median, zip(*runs, strict=True))) for runs in costs.values()]


def compare(peer: Job, ours: list[Job], rounds: int) -> None:
    theirs, *costs = median_costs(peer, ours, rounds)
    print(f"  {peer.name:<28} {theirs}")
    for job, cost in zip(ours, costs, strict=True):
        line = f"  {job.name:<28} {cost}: 1/{theirs.cpu / cost.cpu:.1f} of the CPU time"
        if (job.output / PAIR[0]).exists():
            same = all(filecmp.cmp(job.output / name, peer.output / name, shallow=False) for name in PAIR)
            line += f", {theirs.wall / cost.wall:.1f} times as fast, {'identical' if same else 'different'} bytes"
        print(line, flush=True)


def tokenizers_version(python: str) -> str:
    ask = [python, "-c", "import tokenizers; print(tokenizers.__version__)"]
    return subprocess.check_output(ask, text=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--also-python", nargs="*", default=[], help="measure ours in these environments as well")
    parser.add_argument("--cases", nargs="+", default=["gpt2", "smollm2", "large"])
    parser.add_argument("--rounds", type=int, default=5, help="how often the peer runs")
    args = parser.parse_args()
    for source in (megatron_ext.__path__[0], args.checkout / "megatron"):  # as pip would have done
        for python in (sys.executable, args.peer_python, *args.also_python):
            subprocess.run([python, "-m", "compileall", "-qq", source], check=False)
    names = {"gpt2": "openai-community/gpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
    with tempfile.TemporaryDirectory() as scratch:
        for case in args.cases:
            corpus, tool = args.corpus, "preprocess_data.py"
            if case == "large":
                corpus, tool = Path(scratch, "large.jsonl"), "preprocess_data_fast.py"
                with corpus.open("wb") as large:
                    for _ in range(10):
                        with args.corpus.open("rb") as part:
                            shutil.copyfileobj(part, large)
            tokenizer = tokenizer_files.find(names.get(case, names["gpt2"])).parent
            common = ["--input", corpus, "--append-eod", *(["--workers", os.cpu_count()] if case != "large" else [])]
            flags = ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", tokenizer]
            flags += ["--use-gigatoken"] if case == "large" else []
            output = Path(scratch, "theirs")
            command = [args.peer_python, args.checkout / "tools" / tool, "--output-prefix", output / "corpus"]
            peer = Job(tool, [*command, *common, *flags], output, args.checkout)
            ours = []
            for number, python in enumerate([sys.executable, *args.also_python]):
                output = Path(scratch, f"ours-{number}")
                command = [python, "-m", "megatron_ext", "preprocess", "--output-prefix", output / "corpus", *common]
                name = f"ours, tokenizers {tokenizers_version(python)}"
                ours.append(Job(name, [*command, "--tokenizer", tokenizer], output))
                if case == "gpt2":
                    output = Path(scratch, f"bare-{number}")
                    command = [python, BARE, corpus, tokenizer / "tokenizer.json", output / "corpus"]
                    ours.append(Job("  its libraries alone", command, output))
            print(f"{case}, {corpus.stat().st_size / 1e6:.0f} MB", flush=True)
            compare(peer, ours, args.rounds)
            if case == "large":
                print_serial_share([*common, "--tokenizer", tokenizer])


if __name__ == "__main__":
    main()
