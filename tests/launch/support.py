import os
import time
from pathlib import Path

import psutil
import pytest

from tests.helpers import COMMAND, TINY, words

LONG = f"""{TINY} --num-layers 2 --global-batch-size 4 --rampup-batch-size 2 2 20 --train-iters 90
    --hidden-dropout 0.1 --num-workers 1"""
AWKWARD = [
    "--",
    "a b",
    "it's",
    'say "x"',
    "$HOME $$ ${local_rank} `id`",
    "line\nbreak",
    "",
    "--m",
    "--",
    "--nproc",
    "%j \\ {x} *",
]
ECHO = "import json, os, sys\nopen(f'args{os.environ[\"RANK\"]}.json', 'w').write(json.dumps(sys.argv[1:]))\n"


def wait_for(condition, seconds=150):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def steps_logged(folder="run"):
    path = Path(folder, "metrics.jsonl")
    return path.read_text().count('"consumed_samples"') if path.exists() else 0


class Launched:
    """A launcher in the background. On leaving, nothing that it started may be alive."""

    def __init__(self, *parts, prefix=(), name="launcher"):
        self.log, self.seen = Path(f"{name}.out"), set()
        with self.log.open("w") as output:
            self.process = psutil.Popen(
                [*prefix, *COMMAND, *words("launch --cpu", *parts)], stdout=output, stderr=output
            )

    def family(self):
        found = [self.process, *self.process.children(recursive=True)]
        self.seen.update(found)
        return found

    def ranks(self):
        self.family()
        return [rank for torchrun in self.process.children() for rank in torchrun.children()]

    def wait_for_steps(self, count):
        wait_for(lambda: steps_logged() >= count or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def status(self):
        status = self.process.wait(150)
        wait_for(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in self.seen), 10)
        return status

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind:
            print(self.log.read_text())
        if self.process.poll() is None:
            self.process.kill()


def unavailable(reason):
    (pytest.fail if os.environ.get("REQUIRE_CLUSTER") else pytest.skip)(reason)
