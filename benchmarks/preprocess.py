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


def print_lower_bound(command: list[object], theirs: Cost) -> None:
    bare = sorted(measure(command) for _ in range(3))[1]
    print(f"  {'  its libraries alone':<28} {bare}: 1/{theirs.cpu / bare.cpu:.1f} of the CPU time", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--also-python", nargs="*", default=[], help="measure ours in these environments as well")
    parser.add_argument("--cases", nargs="+", default=["gpt2", "smollm2", "large"])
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
            peer = [args.peer_python, args.checkout / "tools" / tool, "--output-prefix", f"{scratch}/theirs"]
            theirs = measure([*peer, *common, *flags], args.checkout)
            print(f"{case}, {corpus.stat().st_size / 1e6:.0f} MB\n  {tool:<28} {theirs}", flush=True)
            for python in (sys.executable, *args.also_python):
                runs = []
                for _ in range(3):
                    Path(scratch, "ours.receipt.json").unlink(missing_ok=True)
                    command = [python, "-m", "megatron_ext", "preprocess", "--output-prefix", f"{scratch}/ours"]
                    runs.append(measure([*command, *common, "--tokenizer", tokenizer]))
                ours = sorted(runs)[1]
                files = [
                    [f"{scratch}/{who}_text_document{end}" for who in ("ours", "theirs")] for end in (".bin", ".idx")
                ]
                same = all(filecmp.cmp(*pair, shallow=False) for pair in files)
                ask = [python, "-c", "import tokenizers; print(tokenizers.__version__)"]
                print(
                    f"  {'ours, tokenizers ' + subprocess.check_output(ask, text=True).strip():<28} {ours}: "
                    f"1/{theirs.cpu / ours.cpu:.1f} of the CPU time, {theirs.wall / ours.wall:.1f} times as fast, "
                    f"{'identical' if same else 'different'} bytes",
                    flush=True,
                )
                if case == "gpt2":
                    print_lower_bound([python, BARE, corpus, tokenizer / "tokenizer.json", f"{scratch}/bare"], theirs)
            if case == "large":
                print_serial_share([*common, "--tokenizer", tokenizer])


if __name__ == "__main__":
    main()
