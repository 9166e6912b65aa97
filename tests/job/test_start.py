"""`choose_start` and `resolve` as pure functions: no folder here exists."""

import subprocess
import sys
from pathlib import Path

import pytest

import megatron_ext as mx
from megatron_ext.job.start import FolderContents, Kind, choose_start
from megatron_ext.job.training_options import TrainerOptions
from megatron_ext.runfolder.journal import Journal
from tests.helpers import RAMP, ROOT, TINY, pretrain, words


def folder(name, *steps, journal=None, is_stock=False):
    path = Path("/", name)
    return FolderContents(path, path, {step: path / "checkpoints" / str(step) for step in steps}, is_stock, journal)


EMPTY, PARENT, STOCK = folder("run"), folder("parent", 9, 6), folder("stock", 5, is_stock=True)


def begun(**journal):
    return folder("run", 12, 8, 6, journal=Journal(**journal))


@pytest.mark.parametrize(
    ("options", "own", "loaded", "kind", "checkpoint"),
    [
        ({}, None, None, Kind.FRESH, None),
        ({}, EMPTY, EMPTY, Kind.FRESH, None),
        ({}, begun(), None, Kind.RESUME, "run 12"),
        ({"finetune": True}, begun(), PARENT, Kind.RESUME, "run 12"),
        ({}, begun(going_back_to=8), None, Kind.RESUME, "run 8"),
        ({"load_step": 6}, begun(), None, Kind.GO_BACK, "run 6"),
        ({"load_step": 6}, begun(went_back=["these"]), None, Kind.RESUME, "run 12"),
        ({"load_step": 6}, begun(went_back=["others"]), None, Kind.GO_BACK, "run 6"),
        ({"load_step": 6}, begun(loaded_step=6), PARENT, Kind.RESUME, "run 12"),
        ({"load_step": 8}, begun(loaded_step=6), PARENT, Kind.GO_BACK, "run 8"),
        ({"load_step": 6}, folder("run", 12, 6), PARENT, Kind.RESUME, "run 12"),
        ({}, EMPTY, PARENT, Kind.BRANCH, "parent 9"),
        ({"load_step": 6}, EMPTY, PARENT, Kind.BRANCH, "parent 6"),
        ({"finetune": True}, None, PARENT, Kind.WEIGHTS_ONLY, "parent 9"),
        ({}, EMPTY, STOCK, Kind.TAKE_OVER, "stock 5"),
        ({"finetune": True}, EMPTY, STOCK, Kind.WEIGHTS_ONLY, "stock 5"),
    ],
)
def test_where_a_job_starts(options, own, loaded, kind, checkpoint):
    start = choose_start(TrainerOptions(**options), "these", own, loaded, {})
    assert (start.kind, start.path and f"{start.path.parts[1]} {start.path.name}") == (kind, checkpoint)


@pytest.mark.parametrize(
    ("options", "own", "loaded", "cause"),
    [
        ({}, STOCK, None, "Megatron's own loop"),
        ({}, EMPTY, folder("typo"), "no checkpoint to load"),
        ({"finetune": True}, EMPTY, EMPTY, "no checkpoint to load"),
        ({"load_step": 7}, begun(), None, r"step 7.*\[6, 8, 12\]"),
        ({"load_step": 7}, EMPTY, None, "step 7"),
        ({"load_step": 7}, EMPTY, PARENT, r"step 7.*\[6, 9\]"),
        ({}, begun(going_back_to=2), PARENT, "is gone"),
    ],
)
def test_a_start_that_cannot_be_had_is_refused(options, own, loaded, cause):
    with pytest.raises(mx.ResumeError, match=cause):
        choose_start(TrainerOptions(**options), "these", own, loaded, {})


def test_damaged_checkpoints_are_passed_over_but_never_for_a_fresh_start():
    own = begun()
    damaged = {own.checkpoints[12]: "cut short", Path("/run/checkpoints/pruned"): "missing"}
    start = choose_start(TrainerOptions(), "", own, PARENT, damaged)
    assert (start.path, list(start.damaged)) == (own.checkpoints[8], [own.checkpoints[12]])
    with pytest.raises(mx.ResumeError, match="no whole one"):
        choose_start(TrainerOptions(), "", own, PARENT, dict.fromkeys(own.checkpoints.values(), "cut short"))


def test_a_resume_is_resolved_without_torch(corpus):
    pretrain(1, corpus, "run", "--shuffle samples --exit-interval 2")
    script = """if True:
        import sys
        from megatron_ext import cli
        from megatron_ext.job.resolve import preview
        job = preview(cli.parse("pretrain", sys.argv[1:]), 2)
        print(job.start.progress.step, job.options.data.shuffle, job.model_keywords["vocab_size"])
        print("torch" in sys.modules)
    """
    flags = words(TINY, RAMP, "--data-path", corpus, "--save", Path("run").absolute())
    printed = subprocess.run([sys.executable, "-c", script, *flags], cwd=ROOT, capture_output=True, text=True)
    assert printed.stdout.split() == ["2", "samples", "100", "False"], printed.stderr
