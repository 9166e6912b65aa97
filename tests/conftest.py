import os

import pytest

from megatron_ext import installs
from megatron_ext.launch.nodes import gpu_count
from tests.helpers import random_documents, write_corpus

os.environ[installs.CPU_VARIABLE] = "1"  # keeps CUDA-only libraries out of this process; GPU tests start their own


def pytest_collection_modifyitems(items):
    if not gpu_count():  # one is enough, as ranks can share it
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("corpus") / "web"
    write_corpus(prefix, random_documents(300), eod_token=0)
    return prefix


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
