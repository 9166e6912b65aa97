"""Kill and signal a run at random moments, changing its ranks at each start: python benchmarks/soak.py [COUNT]

At the end every step must be in metrics.jsonl once, with the samples of an unbroken run. Each step logs a checksum of
its tokens to show that.
"""

import collections
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import megatron_ext as mx
from megatron_ext.runfolder import metrics

LAYOUTS = [(1, 1, 1), (2, 1, 1), (2, 2, 1), (2, 1, 2), (3, 1, 1)]  # ranks, tensor, pipeline


def job(folder: str, run: str, steps: str, tensor: str, pipeline: str) -> None:
    def forward_step(batches: Any, model: Any) -> tuple[Any, Any]:
        batch = next(batches)
        checksum = [(batch["tokens"] * (batch["position_ids"] + 1)).sum(), len(batch["tokens"])]
        losses = model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
        return losses, lambda output: (output.sum(), batch["loss_mask"].sum(), {"checksum": checksum})

    data = mx.GPTDataset(mx.Corpus(f"{folder}/corpus"), 16)
    plan = mx.Plan(data, mx.BatchSchedule.rampup(6, 18, increment=6, over="600 samples"), f"{steps} steps")
    world = mx.initialize(mx.Layout(1, tensor=int(tensor), pipeline=int(pipeline)))
    sizes = {
        "vocab_size": 100,
        "max_position_embeddings": 16,
        "num_layers": 2,
        "hidden_size": 32,
        "num_attention_heads": 2,
    }
    model = mx.build_gpt(world, **sizes, hidden_dropout=0, attention_dropout=0, use_distributed_optimizer=True)
    options = {"forward_step": forward_step, "save_interval": 4 if run == "soaked" else None, "keep_checkpoints": 2}
    for _ in mx.Trainer(
        world, plan, model, mx.build_optimizer(model, lr=1e-3), directory=f"{folder}/{run}", **options
    ).run():
        pass


def start(folder: Path, run: str, steps: int, layout: tuple[int, int, int]) -> psutil.Popen:
    launch = ["-m", "megatron_ext", "launch", "--cpu", "--nproc", layout[0], "--log-dir", folder / "logs"]
    command = [sys.executable, *launch, __file__, "job", folder, run, steps, *layout[1:]]
    with (folder / "output").open("w") as output:
        return psutil.Popen([str(word) for word in command], stdout=output, stderr=output)


def strike(folder: Path, layout: tuple[int, int, int], rng: random.Random) -> tuple[str, str, str]:
    moment = rng.choice(["start-up", "training", "training", "a save", "a save"])
    number, target = (
        rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGUSR1]),
        rng.choice(["launcher", "a rank", "all"]),
    )
    launcher, began = start(folder, "soaked", 100_000, layout), time.monotonic()

    def ranks() -> list[psutil.Process]:
        return [rank for torchrun in launcher.children() for rank in torchrun.children()]

    def ready() -> bool:
        if moment == "start-up":
            return len(ranks()) == layout[0]
        saving = any(
            path.stat().st_mtime > launcher.create_time() for path in folder.glob("soaked/checkpoints/*.partial")
        )
        return "\nstep " in (folder / "output").read_text() and (moment == "training" or saving)

    while True:
        if launcher.poll() is not None or time.monotonic() - began > 180:
            sys.exit(f"the job did not come up:\n{(folder / 'output').read_text()}")
        try:
            if ready():
                break
        except (FileNotFoundError, psutil.NoSuchProcess):
            pass
        time.sleep(0.02)
    time.sleep(rng.uniform(0, {"start-up": 3, "training": 2, "a save": 0.1}[moment]))
    everyone = [launcher, *launcher.children(recursive=True)]
    for victim in {"launcher": [launcher], "a rank": [rng.choice(ranks())], "all": everyone}[target]:
        if victim.is_running():
            os.kill(victim.pid, number)
    status = launcher.wait(120)
    deadline = time.monotonic() + 10
    while (
        left := [each for each in everyone if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]
    ) and time.monotonic() < deadline:
        time.sleep(0.1)
    if left or (number != signal.SIGKILL and status != 75 and (moment != "start-up" or target != "a rank")):
        sys.exit(
            f"{number.name} to {target} in {moment}: status {status}, left {left}\n{(folder / 'output').read_text()}"
        )
    print(f"{number.name} to {target} during {moment} on {layout}: status {status}", flush=True)
    return number.name, target, moment


def main(count: int) -> None:
    rng, layout, strikes = random.Random(0), LAYOUTS[0], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with mx.CorpusWriter(folder / "corpus") as writer:
            for length in range(2, 300):
                writer.add(np.random.default_rng(length).integers(100, size=length))
        for _ in range(count):
            layout = rng.choice([each for each in LAYOUTS if each[0] != layout[0]])
            strikes.append(strike(folder, layout, rng))
        steps = metrics.read(folder / "soaked")[-1]["step"] + 5
        for run in ("soaked", "unbroken"):
            if start(folder, run, steps, LAYOUTS[0]).wait():
                raise subprocess.SubprocessError((folder / "output").read_text())
        soaked, unbroken = (
            [(r["step"], r["consumed_samples"], r["metrics"], r["loss"]) for r in metrics.read(folder / run)]
            for run in ("soaked", "unbroken")
        )
    if [each[:3] for each in soaked] != [each[:3] for each in unbroken] or len(soaked) != steps:
        sys.exit("the soaked run's steps or samples differ from the unbroken run's")
    drift = max(abs(a[3] - b[3]) for a, b in zip(soaked, unbroken, strict=True))
    print(dict(collections.Counter(word for each in strikes for word in each)))
    print(f"{steps} steps, each logged once with the unbroken run's samples; losses differ by at most {drift:.1e}")


if __name__ == "__main__":
    job(*sys.argv[2:]) if sys.argv[1:2] == ["job"] else main(int(sys.argv[1]) if sys.argv[1:] else 30)
