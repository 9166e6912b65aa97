import pytest

from megatron_ext.preprocess import inputs


@pytest.fixture
def small_tasks(monkeypatch):
    """Cut inputs every 512 bytes, so that small files make many tasks."""
    monkeypatch.setattr(inputs, "chunk_bytes", lambda files: 512)
