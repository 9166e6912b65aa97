import json
from functools import partial
from pathlib import Path

import pytest

import megatron_ext as mx
from megatron_ext.data.lists import PARTS, DataLists, DataPaths, Listing
from tests.helpers import command

MAKE = partial(mx.GPTDataset, seq_length=8)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_megatrons_ways_of_listing_corpora(sources, encoding):
    Path("args.txt").write_bytes("# web\r\n0.75 data/a\r\n\r\n0.25\tdata/b  # code".encode(encoding))
    Path("splits.json").write_bytes(
        json.dumps({"train": [3, "data/a", "1", "data/b"], "valid": "data/c", "test": None}).encode(encoding)
    )
    lists = ("--data-path 3 data/a 1 data/b", "--data-args-path args.txt", "--per-split-data-args-path splits.json")
    for flags in (*lists, "--train-data-path 3 data/a 1 data/b --valid-data-path data/c"):
        status, output = command("plan --json --seq-length 8 --global-batch-size 4 --train-iters 10", flags)
        assert status == 0, output
        assert [(each["name"], each["share"]) for each in json.loads(output)["sources"]] == [("a", 0.75), ("b", 0.25)]
    assert (
        "WEIGHT PREFIX"
        in command("plan --seq-length 8 --global-batch-size 4 --train-iters 1 --data-path 3 data/a data/b")[1]
    )


def test_a_corpus_listed_twice_gets_two_orders(sources):
    flags = "--seq-length 8 --global-batch-size 8 --train-iters 1 --data-path 1 data/a 1 data/a"
    samples = json.loads(command("trace --json --step 1", flags)[1])["samples"]
    assert len({(each["documents"][0]["document"], each["documents"][0]["start"]) for each in samples}) > 4


def test_the_default_split_drops_an_empty_part_and_a_given_one_refuses_it(sources):
    lists = DataLists.from_paths(DataPaths(data_path=["data/a"], mmap_bin_files=False))
    train, valid, test = (lists.blend(part, MAKE) for part in PARTS)
    assert (len(train.sources["a"].corpus), len(valid.sources["a"].corpus), test) == (39, 1, None)
    assert lists.mode == "pread"
    with pytest.raises(mx.ConfigError, match="test part .* empty"):
        DataLists.from_paths(DataPaths(data_path=["data/a"], split="969,30,1")).blend("train", MAKE)


def test_a_later_stage_may_add_a_source(sources):
    lists = DataLists.from_paths(DataPaths(train_data_path=["data/a"]))
    blend = lists.blend("train", MAKE, stages=[("10 samples", Listing.parse(["1 data/a 3 data/b"]))])
    assert blend.counts(18) == {"a": 12, "b": 6}
    assert lists.blend("valid", MAKE) is None


@pytest.mark.parametrize(
    ("paths", "cause"),
    [
        (DataPaths(), "exactly one of .* got none"),
        (DataPaths(data_path=["a"], test_data_path=["b"]), "got --data-path and --test-data-path"),
        (DataPaths(valid_data_path=["a"]), "training list is needed"),
        (DataPaths(train_data_path=["a"], split="9,1"), "--split has no meaning"),
        (DataPaths(data_args_path="missing.txt"), "missing.txt cannot be read"),
        (DataPaths(per_split_data_args_path="odd.json"), "the key 'validation'"),
    ],
)
def test_bad_paths_are_named(paths, cause):
    Path("odd.json").write_text('{"train": "a", "validation": "b"}')
    with pytest.raises(mx.ConfigError, match=cause):
        DataLists.from_paths(paths)
