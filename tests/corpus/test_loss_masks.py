import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import megatron_ext as mx
from megatron_ext.testing import run_on_ranks
from tests.helpers import command, write_corpus


def masked_corpus(prefix="chat", documents=40):
    """Just the even tokens count."""
    rng = np.random.default_rng(0)
    with mx.CorpusWriter(prefix, dtype="uint16") as writer:
        for _ in range(documents):
            tokens = rng.integers(0, 50, rng.integers(1, 20))
            writer.add(tokens, loss_mask=tokens % 2 == 0)
    return mx.Corpus(prefix)


def test_the_pair_is_the_one_without_a_mask_and_documents_without_one_count_whole():
    with mx.CorpusWriter("a", dtype="uint16") as writer:
        writer.add([1, 2])
        writer.add([5, 6, 7, 0], loss_mask=[0, 0, 1, 1])
        writer.add([], loss_mask=[])
        writer.add_sequences([[3], [4]])
    with mx.CorpusWriter("plain", dtype="uint16") as writer:
        for document in ([[1, 2]], [[5, 6, 7, 0]], [[3], [4]]):
            writer.add_sequences(document)
    assert [mx.Corpus("a").loss_mask(n).tolist() for n in range(3)] == [[1, 1], [0, 0, 1, 1], [1, 1]]
    assert all(Path("a" + end).read_bytes() == Path("plain" + end).read_bytes() for end in (".bin", ".idx"))
    assert [json.loads(Path(name + ".meta.json").read_text())["version"] for name in ("a", "plain")] == [2, 1]
    assert not write_corpus("a", [[1, 2]]).has_loss_mask and not os.path.exists("a.loss_mask")


@pytest.mark.parametrize("mask", [[1], [0, 2], [0.5, 1], ["0", "1"], [[0, 1]], [-100, 1]])
def test_a_bad_mask_is_refused(mask):
    with pytest.raises(mx.CorpusError, match="loss_mask"), mx.CorpusWriter("a") as writer:
        writer.add([1, 2], loss_mask=mask)
    assert not os.listdir()


def test_a_lost_short_or_damaged_mask_is_refused():
    whole = masked_corpus().pair.fingerprint
    shutil.move("chat.loss_mask", "kept")
    with pytest.raises(mx.CorpusError, match="chat.loss_mask is missing"):
        mx.Corpus("chat")
    mask = Path("kept").read_bytes()
    Path("chat.loss_mask").write_bytes(mask[:-1])
    with pytest.raises(mx.CorpusError, match="cut short"):
        mx.Corpus("chat")
    Path("chat.loss_mask").write_bytes(b"\1" * len(mask))
    assert "chat.loss_mask does not match the checksum" in command("verify chat")[1]
    os.remove("chat.meta.json")
    shutil.move("kept", "chat.loss_mask")
    assert mx.Corpus("chat").pair.fingerprint == whole
    os.remove("chat.loss_mask")
    assert mx.Corpus("chat").pair.fingerprint != whole  # so a resume refuses it


def test_merge_verify_and_inspect_know_masks():
    chat = masked_corpus()
    write_corpus("web", [[1, 3, 5]])
    assert command("merge web chat web --output-prefix all")[0] == 0
    merged = mx.Corpus("all")
    expected = [[1, 1, 1], *((tokens % 2 == 0).tolist() for tokens in chat), [1, 1, 1]]
    assert [merged.loss_mask(n).tolist() for n in range(len(merged))] == expected
    assert "loss mask" in command("verify all")[1]
    shown = json.loads(command("inspect all --documents 1 --json")[1])
    assert shown["with_loss"] == sum(map(sum, expected)) and shown["shown"][0]["loss_mask"] == expected[1]


@pytest.mark.parametrize("options", [{}, {"shuffle": "samples"}, {"reset_attention_mask": True}], ids=str)
def test_masked_and_plain_sources_blend_in_datasets_and_loaders(options):
    corpora = {"chat": masked_corpus(), "web": write_corpus("web", [range(50, 99)] * 9)}
    blend = mx.Blend({name: mx.GPTDataset(corpus, 13, **options) for name, corpus in corpora.items()})
    plan = mx.Plan(blend, mx.BatchSchedule.constant(4), "9 steps", valid=blend)

    def check(batch):
        assert (batch["loss_mask"] == ((batch["labels"] % 2 == 0) | (batch["labels"] >= 50)) * 1.0).all()

    def run():
        loaders = mx.build_loaders(mx.initialize(mx.Layout(2, tensor=2)), plan, full_validation=True)
        for batch in loaders.train:
            check(batch)
        return sum(batch["loss_mask"].sum().item() for batch in loaders.valid["valid"])

    for sample in blend.samples(range(36)):
        check(sample)
    labels = np.concatenate(list(corpora["chat"]))[1:]
    assert run_on_ranks(run, 2) == [(labels % 2 == 0).sum() + 9 * 49 - 1] * 2
