import json
import subprocess
import sys
from pathlib import Path

import pytest

import megatron_ext as mx
from tests.corpus.dialects import write_dialect
from tests.helpers import ROOT, command, random_documents, write_corpus
from tests.preprocess.support import build, jsonl

DOCUMENTS = random_documents(5)


def same_pair(first, second):
    return all(Path(first + end).read_bytes() == Path(second + end).read_bytes() for end in (".bin", ".idx"))


def test_a_merge_has_the_bytes_of_a_single_pass():
    write_corpus("parts/a", DOCUMENTS[:2]), write_corpus("parts/b", DOCUMENTS[2:]), write_corpus("whole", DOCUMENTS)
    subprocess.run(
        [sys.executable, ROOT / "tools/merge_datasets.py", "--input", "parts", "--output-prefix", "m"], check=True
    )
    assert same_pair("m", "whole")


@pytest.mark.parametrize("dialect", ["megatron", "fairseq", "megatron-legacy", "fairseq-legacy"])
def test_a_merge_widens_and_converts(dialect):
    write_corpus("a", DOCUMENTS), write_dialect("b", [[[70000, 1]]], dialect)
    write_corpus("whole", [*DOCUMENTS, [70000, 1]], "int32")
    assert command("merge a b --output-prefix m")[0] == 0 and same_pair("m", "whole")
    status, output = command("merge a b --output-prefix m --dtype uint16 --overwrite")
    assert status == 2 and "70000 does not fit" in output and same_pair("m", "whole")


def test_a_merge_does_not_overwrite_an_input_or_skip_half_a_pair():
    write_corpus("d/a", DOCUMENTS)
    assert "both an input and the output" in command("merge d/a --output-prefix d/a")[1]
    write_corpus("d/z", DOCUMENTS)
    assert "both an input and the output" in command("merge d --output-prefix d/a")[1]
    Path("d/b.bin").touch()
    assert "b.idx" in command("merge d --output-prefix m")[1]


def test_verify_finds_one_changed_token_and_tokens_beyond_a_vocabulary():
    write_corpus("c", random_documents(40_000))
    assert command("verify c")[0] == 0
    assert "outside a vocabulary of 50" in command("verify c --vocab-size 50")[1]
    with open("c.bin", "r+b") as file:
        file.seek(100_001)
        file.write(b"\1")
    for line in ("verify c", "merge c --output-prefix m"):
        status, output = command(line)
        assert status == 2 and "c.bin does not match the checksum" in output


def test_verify_reads_the_whole_index_of_a_pair_without_a_sidecar():
    write_dialect("c", [[each] for each in DOCUMENTS], "megatron")
    with open("c.idx", "r+b") as file:
        file.seek(34 + 4 * 2)
        file.write(b"\x7f")
    assert len(mx.Corpus("c")) == 5
    assert "sequence 3" in command("verify c")[1]


def test_inspect():
    build(jsonl(["a", "bcd", "\x1b[2Jef"]))
    facts = json.loads(command("inspect out_text_document --json --documents 1")[1])
    assert (facts["documents"], facts["tokens"], facts["tokenizer"], facts["shown"][0]["text"]) == (
        3,
        10,
        "bytes",
        "bcd",
    )
    assert [list(each.values()) for each in facts["lengths"]["histogram"]] == [[1, 1, 1], [2, 3, 1], [4, 7, 1]]
    assert "\\x1b[2Jef" in command("inspect out_text_document.idx --documents -1")[1]
    assert "no document 7" in command("inspect out_text_document --documents 7")[1]
