import pickle
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import megatron_ext as mx
from megatron_ext.testing import run_on_ranks
from tests.helpers import column, command, files_in, pretrain, random_documents, write_corpus


def megatrons(prefixes, weights, split, cache):
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    lists = (
        {"blend": (prefixes, weights), "split": split}
        if split
        else {"blend_per_split": [(prefixes, weights), None, None]}
    )
    tokenizer = SimpleNamespace(unique_identifiers={"class": "Theirs"}, vocab_size=100, eod=0, eos=0)
    masks = dict.fromkeys(("reset_position_ids", "reset_attention_mask", "eod_mask_loss"), False)
    config = GPTDatasetConfig(
        random_seed=5, sequence_length=8, tokenizer=tokenizer, path_to_cache=cache, **lists, **masks
    )
    train = BlendedMegatronDatasetBuilder(GPTDataset, [300, 4, 4], lambda: True, config).build()[0]
    return np.array([[*train[n]["tokens"].tolist(), int(train[n]["labels"][-1])] for n in range(len(train))])


def ours(prefixes=("a",), weights=None, split="8,1,1", cache="cache"):
    return mx.MegatronOrder(prefixes, weights, seq_length=8, samples=300, split=split, seed=5, cache=cache)


@pytest.fixture(autouse=True)
def _corpora(_work_in_a_scratch_folder):
    write_corpus("a", random_documents(60, 1))
    write_corpus("b", random_documents(90, 2))


@pytest.mark.parametrize("split", ["8,1,1", None])
@pytest.mark.parametrize(
    ("prefixes", "weights"), [(["a"], None), (["a"], [1.0]), (["a", "b"], None), (["a", "b"], [0.3, 0.7])]
)
def test_equal_to_megatrons_builder_and_sharing_its_cache(prefixes, weights, split):
    (expected,) = run_on_ranks(megatrons, 1, prefixes, weights, split, "theirs")
    before = files_in("theirs")
    for cache in ("theirs", "fresh", None):
        order = pickle.loads(pickle.dumps(ours(prefixes, weights, split, cache)))
        assert np.array_equal(order.take(range(len(order))), expected)
    assert files_in("theirs") == {**before, ".lock": b""}
    assert not Path("a").exists()
    holding = [n for n, spans in enumerate(order.documents(range(len(order)))) if any(s[:2] == ("a", 7) for s in spans)]
    assert order.positions_of("a", 7, len(order)) == holding != []


@pytest.mark.parametrize("shared", [True, False])
def test_ranks_with_and_without_a_shared_folder(shared):
    def read():
        import torch.distributed as dist

        return (
            ours(["a", "b"], [1, 2], cache="cache" if shared else f"cache{dist.get_rank()}").take(range(300)).tolist()
        )

    assert run_on_ranks(read, 2) == [ours(["a", "b"], [1, 2], cache=None).take(range(300)).tolist()] * 2


@pytest.mark.parametrize("fault", ["regenerated", "cut short", "pickle"])
def test_a_bad_cache_is_never_used(fault):
    ours()
    table = next(Path("cache").glob("*shuffle_index.npy"))
    if fault == "regenerated":
        write_corpus("a", random_documents(60, 1)[::-1])
    else:
        table.write_bytes(table.read_bytes()[:200] if fault == "cut short" else b"cos\nmkdir\n(S'ran'\ntR.")
    assert np.array_equal(ours().take(range(300)), ours(cache=None).take(range(300)))
    assert not Path("ran").exists()


def test_the_recipe_trains_resumes_and_traces_in_that_order(corpus):
    flags = "--data-order megatron --data-cache-path cache --num-workers 1"
    pretrain(2, corpus, "run", flags, "--exit-interval 5")
    shutil.rmtree("cache")
    with pytest.raises(mx.ResumeError, match="samples of .* was 96 and is now 108"):
        pretrain(1, corpus, "run", flags, "--train-iters 9")
    pretrain(1, corpus, "run", flags)
    assert len(column("run")) == 8 and "web, document" in command("trace run --step 8")[1]
    with pytest.raises(mx.ConfigError, match="its data has"):
        mx.Plan(ours(), mx.BatchSchedule.constant(8), "99 steps")


def test_a_cache_is_not_used_for_a_longer_corpus_that_was_renamed_into_place():
    write_corpus("now/a", random_documents(60)), write_corpus("next/a", random_documents(90))
    ours(["now/a"])
    Path("now").rename("before"), Path("next").rename("now")
    assert np.array_equal(ours(["now/a"]).take(range(300)), ours(["now/a"], cache=None).take(range(300)))
