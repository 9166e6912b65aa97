"""The time and memory of exporting a Llama of 1.2B parameters in bf16, beside copying the exported files.

python benchmarks/export.py [FOLDER]

It needs 14 GB of memory and 20 GB in FOLDER, which is a temporary one by default.
"""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROUNDS = 5
JOB = """--mock-data --vocab-size 128256 --num-layers 16 --hidden-size 2048 --ffn-hidden-size 8192 --swiglu
    --num-attention-heads 32 --num-query-groups 8 --group-query-attention --position-embedding-type rope
    --normalization RMSNorm --disable-bias-linear --bf16 --grad-reduce-in-bf16 --tensor-model-parallel-size 2
    --optimizer sgd --sgd-momentum 0 --lr 1e-3 --seq-length 8 --train-iters 1 --eval-iters 0 --num-workers 0"""
LARGEST_TENSOR = 128256 * 2048 * 2


def export_here(run: str, to: str) -> None:
    """In a process of its own, so that the peak is the export's."""
    import megatron_ext.weights.export  # noqa: F401
    from megatron_ext.cli import main

    started = time.perf_counter()
    if main(["export", run, "--to", to]):
        sys.exit(1)
    seconds = time.perf_counter() - started
    peak = 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])
    print(json.dumps([seconds, peak]))


def copy(source: Path, target: Path) -> tuple[float, float]:
    """The seconds until the copy is in the page cache, and until it is on the disk, as an export is when it ends."""
    started = time.perf_counter()
    shutil.copytree(source, target)
    cached = time.perf_counter() - started
    os.sync()
    return cached, time.perf_counter() - started


def measure(folder: Path) -> None:
    launch = [sys.executable, "-m", "megatron_ext", "launch", "--cpu", "--nproc", "2", "--log-dir", folder / "logs"]
    subprocess.run([*launch, "pretrain", *JOB.split(), "--save", folder / "run"], check=True)
    rows = []
    for _ in range(ROUNDS):
        os.sync()
        child = [sys.executable, __file__, "--export", folder / "run", folder / "out"]
        seconds, peak = json.loads(subprocess.run(child, check=True, capture_output=True).stdout.splitlines()[-1])
        rows.append((seconds, peak, *copy(folder / "out", folder / "copy")))
        size = sum(path.stat().st_size for path in (folder / "out").iterdir())
        for name in ("out", "copy"):
            shutil.rmtree(folder / name)
    seconds, peak, cached, synced = (statistics.median(column) for column in zip(*rows, strict=True))
    print(f"{size / 1e9:.2f} GB exported; the largest tensor has {LARGEST_TENSOR / 1e6:.0f} MB")
    print(f"export {seconds:.2f} s, with a peak of {peak / 1e6:.0f} MB")
    print(f"copy to the disk {synced:.2f} s: ratio {seconds / synced:.2f}")
    print(f"copy to the page cache {cached:.2f} s: ratio {seconds / cached:.2f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--export"]:
        export_here(*sys.argv[2:])
    else:
        with tempfile.TemporaryDirectory(dir=next(iter(sys.argv[1:]), None)) as temporary:
            measure(Path(temporary))
