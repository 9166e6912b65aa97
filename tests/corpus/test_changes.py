import os
from pathlib import Path

import numpy as np
import pytest

import megatron_ext as mx
from megatron_ext.corpus import changes
from tests.helpers import counting_corpus

MODES = ["mmap", "pread", "cache"]


def opened(mode="mmap", sidecar=True, tokens=200):
    counting_corpus("c", [tokens] * 500)
    if not sidecar:
        os.remove("c.meta.json")
    for path in ("c.bin", "c.idx"):
        os.utime(path, (1e9, 1e9))  # so that a write shows, however coarse the clock
    return mx.Corpus("c", mode=mode)


def overwrite(path, at):
    with open(path, "r+b") as file:
        file.seek(at)
        file.write(b"\x01\x02\x03\x04")


@pytest.mark.parametrize("sidecar", [True, False])
@pytest.mark.parametrize(("path", "at"), [("c.bin", 40_000), ("c.idx", 100)])  # no sample covers that of the .bin
def test_four_changed_bytes_are_found_and_the_file_is_named(path, at, sidecar):
    corpus = opened(sidecar=sidecar)
    overwrite(path, at)
    for check in (corpus.check_unchanged, corpus.check_unchanged, lambda: corpus[0]):
        with pytest.raises(mx.CorpusError, match=f"{path} changed after.*other content"):
            check()


@pytest.mark.parametrize("sidecar", [True, False])
@pytest.mark.parametrize("mode", MODES)
def test_a_touched_file_is_read_once_and_accepted(mode, sidecar, monkeypatch, capsys):
    corpus = opened(mode, sidecar)
    os.utime("c.bin")
    os.utime("c.idx")
    assert corpus[1].tolist() == list(range(200, 400))
    monkeypatch.delattr(os, "pread")
    corpus.check_unchanged()
    assert not capsys.readouterr().err


def test_a_large_file_without_a_sidecar_is_sampled_with_one_warning(capsys):
    corpus = opened(sidecar=False, tokens=1000)
    os.utime("c.bin")
    corpus.check_unchanged()
    corpus.check_unchanged()
    assert capsys.readouterr().err.count("only samples") == 1
    overwrite("c.bin", 0)
    os.utime("c.bin", (2e9, 2e9))
    with pytest.raises(mx.CorpusError, match=r"c\.bin changed"):
        corpus.check_unchanged()


def test_what_a_reader_only_samples_is_read_whole_by_the_check(monkeypatch):
    monkeypatch.setattr(changes, "SUMMED_BY_READERS", 1000)
    corpus = opened()
    corpus[0]
    corpus.close()
    overwrite("c.bin", 40_000)
    assert corpus[0].tolist() == list(range(200))
    with pytest.raises(mx.CorpusError, match=r"c\.bin changed"):
        corpus.check_unchanged()


@pytest.mark.parametrize("mode", ["mmap", "pread"])
def test_a_file_cut_short_while_it_is_open_is_named(mode):
    data = mx.GPTDataset(opened(mode), 8)
    data.take([0])
    os.truncate("c.bin", 100)
    for check in (lambda: data.take(np.arange(100)), data.corpus.check_unchanged):
        with pytest.raises(mx.CorpusError, match=r"c\.bin .*cut short"):
            check()


def test_a_file_that_is_gone_is_named():
    corpus = opened()
    Path("c.idx").unlink()
    with pytest.raises(mx.CorpusError, match=r"c\.idx cannot be read"):
        corpus.check_unchanged()
