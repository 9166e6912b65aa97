import json
import re
from functools import partial
from pathlib import Path

import pytest

import megatron_ext as mx
from megatron_ext import cli
from megatron_ext.data.listing import Listing, read_list_file
from megatron_ext.data.lists import PARTS, DataLists, DataPaths
from megatron_ext.job.plan import plan_from
from megatron_ext.runfolder.history import History
from tests.helpers import command, words, write_corpus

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


def shares(*flags):
    status, output = command("plan --json --seq-length 8 --global-batch-size 4 --train-iters 10", *flags)
    assert status == 0, output
    return {each["name"]: each["share"] for each in json.loads(output)["sources"]}


@pytest.mark.parametrize(
    "train",
    [
        {"data/a": 0.9, "data/b": 0.1},
        {"data/a": "90", "data/b": 10},
        [[0.9, "data/a"], [0.1, "data/b"]],
        ["0.9 data/a", "0.1 data/b"],
        "9 'data/a' 1 data/b",
    ],
)
def test_each_shape_of_a_per_split_list_keeps_its_weights(sources, train):
    Path("splits.json").write_text(json.dumps({"train": train}))
    assert shares("--per-split-data-args-path splits.json") == {"a": 0.9, "b": 0.1}


@pytest.mark.parametrize(
    ("train", "cause"),
    [
        ({"0.9": "data/a"}, "weight of '0.9' must be a number"),
        ({"data/a": True}, "must be a number, not true"),
        ({"data/a": {"weight": 1}}, "must be a number"),
        ([{"path": "data/a", "weight": 1}], "neither a weight nor a prefix"),
        ([["data/a", "data/b"], [9, 1]], "neither a weight nor a prefix"),
        (["data/a", 9, "data/b", 1], "WEIGHT PREFIX"),
        (7, "a string, an array or an object"),
    ],
)
def test_other_shapes_are_refused(sources, train, cause):
    Path("splits.json").write_text(json.dumps({"train": train}))
    with pytest.raises(mx.ConfigError, match=f'splits.json, "train": .*{cause}'):
        DataLists.from_paths(DataPaths(per_split_data_args_path="splits.json"))


def test_what_may_be_meant_otherwise_is_named():
    Path("splits.json").write_text('{"train": "a", "train": "b"}')
    with pytest.raises(mx.ConfigError, match="'train' 2 times"):
        DataLists.from_paths(DataPaths(per_split_data_args_path="splits.json"))
    for year in ("2023", "2024"):
        write_corpus(year, [[1, 2]])
    with pytest.warns(UserWarning, match=r"write \./2023"):
        assert Listing.parse(["2023", "2024"]) == Listing(["2024"], [2023])


@pytest.mark.parametrize(
    ("text", "second"),
    [
        ('3 a 1 "my data/b #2"  # quoted', "my data/b #2"),
        ("'3' 'a'\n1 'my data/b'", "my data/b"),
        ("3 a 1 my\\ data/b", "my data/b"),
        ("3 a \\\n  1 b \\\n", "b"),
        ("3 a\\\r\n1 b\\ \r\n", "b"),
        ("3 a \\  # web\n1 b", "b"),
        ('"3 a"\n"1 b"', "b"),
        ("3 a 1 bob's/b#2", "bob's/b#2"),
    ],
)
def test_a_list_file_may_be_copied_from_a_shell_script(text, second):
    Path("args.txt").write_bytes(text.encode())
    assert read_list_file("args.txt") == Listing(["a", second], [3, 1])


def test_an_open_quote_is_named():
    Path("args.txt").write_text('3 a\n1 "my data/b\n')
    with pytest.raises(mx.ConfigError, match=r"args\.txt: line 2 has a quote"):
        read_list_file("args.txt")


@pytest.mark.parametrize("order", ["", "--data-order megatron --data-cache-path ~/cache"])
def test_a_tilde_is_the_home_folder(sources, monkeypatch, order):
    monkeypatch.setenv("HOME", str(Path("data").absolute()))
    Path("data/args.txt").write_text("3 ~/a 1 '~/b'")
    assert shares("--data-args-path ~/args.txt --split 1,0,0", order) == {"a": 0.75, "b": 0.25}
    assert Path("data/cache").exists() == bool(order)
    assert not Path("~").exists()


def plan_of(flags):
    options = cli.parse("pretrain", words("--seq-length 8 --global-batch-size 4 --train-iters 10", flags))
    return plan_from(options, 1)


def test_a_source_that_a_later_stage_adds_is_validated(sources):
    plan = plan_of("--data-path data/a --data-stage 5steps 1 data/a 1 data/b --split 8,2,0 --multiple-validation-sets")
    assert {name: data.corpus.documents for name, data in plan.valid.items()} == dict.fromkeys("ab", range(32, 40))


@pytest.mark.parametrize("order", ["instant", "megatron"])
def test_a_run_on_ignored_weights_is_told_how_to_go_on(sources, order):
    def plan_with(train):
        Path("splits.json").write_text(json.dumps({"train": train}))
        return plan_of(f"--per-split-data-args-path splits.json --data-order {order}")

    def resume(train):
        plan = plan_with(train)
        return History.begin(trained.description, trained.batch).continued(plan.description, plan.batch, 8, False)

    trained = plan_with(["data/a", "data/b"])
    with pytest.raises(mx.ResumeError, match="as the run was trained, give") as refusal:
        resume({"data/a": 0.9, "data/b": 0.1})
    assert resume(["data/a", "data/b"]).earlier_data == ()
    if order == "instant":
        a, b = re.search(r"give the weights \{a: (\d+), b: (\d+)\}", str(refusal.value)).groups()
        assert resume({"data/a": a, "data/b": b}).earlier_data == ()
