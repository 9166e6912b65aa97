import pytest

from megatron_ext.preprocess.read import chunks


@pytest.fixture
def small_tasks(monkeypatch):
    """Cut inputs every 512 bytes, so that small files make many tasks."""
    monkeypatch.setattr(chunks, "chunk_bytes", lambda files: 512)
