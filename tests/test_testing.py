import os
import threading
import time

import pytest
import torch.distributed as dist

from megatron_ext.testing import run_on_ranks


def test_results_come_in_rank_order_and_ranks_see_todays_environment(monkeypatch):
    monkeypatch.setenv("GREETING", "hello")
    results = run_on_ranks(lambda step: (dist.get_rank() * step, os.environ["GREETING"]), 3, 10)
    assert results == [(0, "hello"), (10, "hello"), (20, "hello")]


def on_rank_1(action):
    if dist.get_rank() == 1:
        action()
    time.sleep(300)


def raise_what_cannot_be_pickled():
    raise ValueError("with a lock", threading.Lock())


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "On rank 1"),
        (raise_what_cannot_be_pickled, RuntimeError, "ValueError.*with a lock"),
        (lambda: os._exit(1), RuntimeError, "rank 1 died"),
    ],
)
def test_a_failure_on_one_rank_ends_the_call(action, error, message):
    with pytest.raises(error, match=message):
        run_on_ranks(on_rank_1, 2, action)


def test_a_time_out_names_the_ranks():
    with pytest.raises(TimeoutError, match=r"ranks \[0\] did not finish"):
        run_on_ranks(time.sleep, 1, 300, timeout=0.5)
