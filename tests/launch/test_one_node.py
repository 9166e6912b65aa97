import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import column, process
from tests.launch.support import AWKWARD, ECHO, LONG, Launched, steps_logged, wait_for

pytestmark = pytest.mark.slow


def checkpoints():
    return sorted(path.name for path in Path("run/checkpoints").iterdir())


def test_arguments_arrive_unchanged_and_output_reaches_console_and_logs():
    Path("s.py").write_text(ECHO + "print('out', os.environ['RANK']); print('err', file=sys.stderr)")
    result = process("launch --cpu --nproc 2 --log-dir logs s.py", AWKWARD)
    assert (result.returncode, sorted(result.stdout.splitlines()), result.stderr) == (
        0,
        ["out 0", "out 1"],
        "err\nerr\n",
    )
    assert json.loads(Path("args1.json").read_text()) == AWKWARD
    assert "out 1" in Path("logs/rank-1.log").read_text()


@pytest.mark.parametrize("failing", [0, 1])
def test_the_first_real_error_is_shown_and_not_its_echoes(failing):
    Path("s.py").write_text(
        f"import torch.distributed as d\nd.init_process_group('gloo')\n"
        f"if d.get_rank() == {failing}: 1 / 0\nd.barrier()\n"
    )
    result = process("launch --cpu --nproc 2 s.py")
    assert result.returncode == 1 and f"rank {failing} failed first" in result.stderr
    assert "ZeroDivisionError" in result.stderr and result.stderr.count("Traceback") == 1
    assert re.findall(r'File "(.*)"', result.stderr) == ["s.py"], "the launcher's own frames are left out"


def test_a_refusal_is_one_line_and_is_not_restarted():
    Path("s.py").write_text("import megatron_ext as mx\nprint('started')\nmx.Corpus('nowhere\\udcff')")  # no UTF-8
    result = process("launch --cpu --max-restarts 2 s.py")
    assert (result.returncode, result.stdout) == (2, "started\n")
    assert "no corpus at" in result.stderr and "Traceback" not in result.stderr


def test_nothing_outlives_a_killed_launcher():
    Path("s.py").write_text("import time\nprint('up')\ntime.sleep(300)")
    with Launched("--nproc 2 s.py") as job:
        wait_for(lambda: job.log.read_text().count("up") == 2)
        assert len(job.ranks()) == 2
        job.process.kill()
        assert job.status() == -signal.SIGKILL


def test_signals_save_once_and_a_killed_rank_restarts_the_job(corpus, unbroken, monkeypatch):
    # torchrun then handles the signals itself, as it does up to torch 2.8.
    Path("sitecustomize.py").write_text("import os\nos.environ.pop('PET_SIGNALS_TO_HANDLE', None)")
    monkeypatch.setenv("PYTHONPATH", os.getcwd(), prepend=":")
    recipe = ("pretrain --save run --data-path", corpus, LONG)
    for number, victims in ((signal.SIGINT, lambda job: job.family()[:1]), (signal.SIGTERM, Launched.family)):
        before = steps_logged()
        with Launched("--nproc 2", *recipe) as job:
            job.wait_for_steps(before + 3)
            assert len(job.family()) == 6, "the launcher, torchrun, two ranks and their loader workers"
            for victim in victims(job):
                victim.send_signal(number)
                if number == signal.SIGTERM:
                    victim.send_signal(signal.SIGUSR1)
            assert job.status() == 75
        assert checkpoints()[-1] == f"step_{steps_logged():08}"
    assert len(checkpoints()) == 2
    before = steps_logged()
    with Launched("--nproc 2 --max-restarts 1", *recipe) as job:
        job.wait_for_steps(before + 3)
        job.ranks()[1].kill()
        assert job.status() == 0 and "restarting the job" in job.log.read_text()
    assert column("run") == unbroken


def test_a_hung_rank_ends_in_a_time_out_with_its_stack(corpus):
    Path("s.py").write_text(
        f"""
import time, megatron_ext as mx
from megatron_ext.mcore.schedule.forward import gpt_forward_step
world = mx.initialize(mx.Layout(), timeout_minutes=0.25)
def stuck_here(batches, model):
    time.sleep(300 * world.rank)
    return gpt_forward_step(batches, model)
plan = mx.Plan(mx.GPTDataset(mx.Corpus({str(corpus)!r}), 8), mx.BatchSchedule.constant(2), "2 steps")
model = mx.build_gpt(world, vocab_size=100, max_position_embeddings=8,
    num_layers=1, hidden_size=8, num_attention_heads=1)
list(mx.Trainer(world, plan, model, mx.build_optimizer(model, lr=0.1), forward_step=stuck_here).run())
"""
    )
    result = process("launch --cpu --nproc 2 s.py")
    assert result.returncode == 1 and "rank 1 is behind, and the job hung: it was stuck in stuck_here" in result.stderr


def test_a_time_out_without_a_python_error_shows_the_stack_of_the_rank_that_hangs():
    Path("s.py").write_text(
        """
import faulthandler, os, signal, time
def stuck_here():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # as inside Trainer.run(); torchrun sends it after a failure
    open("stuck", "w").close()
    time.sleep(300)
if os.environ["RANK"] == "1":
    stuck_here()
while not os.path.exists("stuck"):
    time.sleep(0.01)
faulthandler.dump_traceback_later(0.1, exit=True)
time.sleep(300)
"""
    )
    result = process("launch --cpu --nproc 2 s.py")
    assert result.returncode == 1 and "in stuck_here" in result.stderr


@pytest.mark.parametrize(("ending", "status"), [("os._exit(0)", 0), ("argparse.ArgumentParser().parse_args()", 2)])
def test_endings_that_are_no_crash_are_not_restarted(ending, status):
    Path("s.py").write_text(f"import argparse, os\nprint('started')\n{ending}")
    result = process("launch --cpu --max-restarts 1 s.py --unknown")
    assert (result.returncode, result.stdout) == (status, "started\n")


def test_a_rank_runs_its_script_without_a_launcher():
    """As under the command that --dry-run prints."""
    Path("s.py").write_text(ECHO + "sys.exit(3)")
    rank = [sys.executable, "-m", "megatron_ext.cli.rank", "script", "s.py", *AWKWARD]
    assert subprocess.run(rank, env={**os.environ, "RANK": "0"}).returncode == 3
    assert json.loads(Path("args0.json").read_text()) == AWKWARD
