import pytest

from tests.helpers import RAMP, TINY, pretrain
from tests.weights.support import LLAMA, export


@pytest.fixture(scope="session")
def run(corpus, tmp_path_factory):
    """A Llama with no padding, saved at steps 4 and 8 on TP=2."""
    folder = tmp_path_factory.mktemp("llama") / "run"
    flags = "--save-interval 4 --make-vocab-size-divisible-by 2 --full-validation --tensor-model-parallel-size 2"
    pretrain(2, corpus, folder, LLAMA, flags, base=f"{TINY} {RAMP}")
    return folder


@pytest.fixture(scope="session")
def exported(run):
    export(run, "--to", run.parent / "model")
    return run.parent / "model"
