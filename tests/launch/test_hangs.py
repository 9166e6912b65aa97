import json
import signal
from pathlib import Path

import pytest

from megatron_ext.launch.hangs import Sighting, culprit
from tests.helpers import column, command
from tests.launch.support import LONG, Launched, steps_logged

pytestmark = pytest.mark.slow

PATIENCE = "--distributed-timeout-minutes 0.2"


def status():
    return json.loads(command("status run --json")[1])


def test_a_stopped_rank_is_named_with_all_stacks_and_the_job_restarts(corpus, unbroken):
    with Launched(
        "--nproc 2 --max-restarts 1 pretrain --save run --save-interval 5 --data-path", corpus, LONG, PATIENCE
    ) as job:
        job.wait_for_steps(7)
        (second,) = (rank for rank in job.ranks() if rank.environ()["RANK"] == "1")
        second.send_signal(signal.SIGSTOP)
        live = status()
        assert (live["state"], live["steps"]) == ("running", 90) and live["seconds_left"] > 0 and live["step"] >= 7
        assert job.status() == 0
    assert "rank 1 is behind, and the job hung: its process was stopped" in job.log.read_text()
    stacks = [log.read_text() for log in Path("run").parent.rglob("rank-*.log")]
    assert len(stacks) == 2 and all("take_step" in each or "_steps" in each for each in stacks)
    assert column("run") == unbroken
    done = status()
    assert (done["state"], done["alive"], done["restarts"], done["seconds_left"]) == ("finished", False, 1, 0)
    assert done["loss"] == unbroken[-1] and done["checkpoint"].endswith("step_00000090")
    assert "run: finished\nstep 90/90" in command("status run")[1]


def test_a_lone_stopped_rank_is_noticed_and_leaves_a_dead_run(corpus):
    with Launched(
        "pretrain --save run --data-path", corpus, LONG, "--train-iters 9000 --distributed-timeout-minutes 0.1"
    ) as job:
        job.wait_for_steps(3)
        job.ranks()[0].send_signal(signal.SIGSTOP)
        assert job.status() == 1
    assert "rank 0 is behind" in job.log.read_text()
    assert (status()["state"], status()["step"], status()["checkpoint"]) == ("dead", steps_logged(), None)
    assert command("status nowhere")[0] == 2


@pytest.mark.cluster
def test_a_stopped_rank_on_another_node_is_named_there(two_nodes, corpus):
    from tests.launch.test_cluster import node

    recipe = ("pretrain --save run --data-path", corpus, LONG, PATIENCE)
    with node(two_nodes, 0, *recipe) as first, node(two_nodes, 1, *recipe) as second:
        first.wait_for_steps(3)
        second.ranks()[0].send_signal(signal.SIGSTOP)
        assert (first.status(), second.status()) == (1, 1)
    assert all("rank 1 is behind" in each.log.read_text() for each in (first, second))


def test_of_ranks_that_all_wait_on_their_devices_the_one_with_the_fewest_collectives_is_behind():
    def seen(rank, **collectives):
        return Sighting(rank, False, False, b"", collectives)

    # Rank 3 is stuck, rank 2 waits for it in their tensor group, and ranks 0 and 1 wait for both.
    ranks = [seen(0, tp0=9, dp0=5), seen(1, tp0=9, dp1=5), seen(2, tp1=8, dp0=4), seen(3, tp1=7, dp1=4)]
    assert culprit(ranks)[0] == 3 and culprit(ranks[:2]) is None


def stuck(rank, file, collectives=5):
    stack = f'Thread 0x1 (most recent call first):\n  File "{file}", line 1 in work\n'
    return Sighting(rank, False, False, stack.encode(), {"all": collectives})


@pytest.mark.parametrize(
    "file",
    [
        "/env/megatron/core/transformer/moe/token_dispatcher.py",
        "/env/megatron/core/optimizer/optimizer.py",
        "/env/megatron_ext/loading/buffers.py",
        "/env/megatron_ext/mcore/optim/optimizer.py",
        "/env/transformer_engine/pytorch/module/linear.py",
        "/env/torch/autograd/graph.py",
        "script.py",
    ],
)
def test_a_rank_that_waits_for_its_device_is_not_blamed(file):
    Path("script.py").write_text("print(loss.item())")
    waiting = [stuck(0, file), stuck(1, file)]
    assert culprit(waiting) is None
    assert culprit([*waiting, stuck(2, file, collectives=4)])[0] == 2
    assert culprit([*waiting, stuck(2, "/env/megatron_ext/corpus/reader.py")])[0] == 2
