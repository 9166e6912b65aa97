import pytest

from tests.helpers import ROOT, column, process, records

pytestmark = pytest.mark.slow


def test_the_demo_runs_the_main_job(tmp_path):
    result = process("demo --dir", tmp_path / "demo")
    assert result.returncode == 0, result.stderr
    assert "TP=2 x PP=2 x DP=1" in result.stdout and "TP=1 x PP=1 x DP=2" in result.stdout
    losses, sizes = column(tmp_path / "demo"), column(tmp_path / "demo", "batch_size")
    assert [record["step"] for record in records(tmp_path / "demo")] == list(range(1, len(losses) + 1))
    assert sizes[0] < sizes[49] < sizes[-1], "the stop lies inside the ramp"
    assert losses[-1] < losses[0] * 2 / 3
    assert len({record["set"] for record in records(tmp_path / "demo", "valid_loss")}) == 2


def test_the_example_script_stops_and_resumes(tmp_path):
    for layout, steps in (("1 2", 40), ("1 1", 70)):
        result = process(
            "launch --cpu --nproc", layout[-1], ROOT / "examples/pretrain_gpt.py", tmp_path / "run", layout
        )
        assert result.returncode == 0, result.stderr
        assert len(column(tmp_path / "run")) == steps
    assert column(tmp_path / "run")[-1] < column(tmp_path / "run")[0] * 2 / 3
