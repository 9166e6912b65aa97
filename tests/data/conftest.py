import pytest

import megatron_ext as mx
from tests.helpers import random_documents, write_corpus


@pytest.fixture
def sources():
    return {
        name: mx.GPTDataset(write_corpus(f"data/{name}", random_documents(40, n)), 8) for n, name in enumerate("abc")
    }
