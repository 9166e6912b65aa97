"""Files as people and other tools save them, and the clutter that lies beside them."""

import csv
import gzip
import io
import json
import tracemalloc
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from backports import zstd

import megatron_ext as mx
from megatron_ext.preprocess.read import chunks
from megatron_ext.preprocess.read.base import ReadOptions
from tests.preprocess.support import TEXTS, build, jsonl, texts_in
from tests.preprocess.test_inputs import read_here

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 12345\n"


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def texts_of(name, content):
    write({name: content})
    return read_here(name)


def sheet(separator=",", header=("id", "text"), end="\r\n"):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=end).writerows([header, *enumerate(TEXTS)])
    return text.getvalue()


def arrow(texts, new=pyarrow.ipc.new_stream, **options):
    table = pyarrow.table({"text": texts})
    with new(sink := io.BytesIO(), table.schema, options=pyarrow.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return sink.getvalue()


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), sink := io.BytesIO())
    return sink.getvalue()


FILES = {
    "strings.json": json.dumps(TEXTS, indent=1),
    "objects.json": "".join(json.dumps({"id": 1, "text": text}, indent=2) + "\n" for text in TEXTS),
    "plain.csv": sheet(end="\n"),
    "excel.CSV": sheet(";", ("ID", " Text ")).encode("utf-8-sig"),
    "unicode.tsv": sheet("\t").encode("utf-16"),
    "titled.csv.gz": gzip.compress(f"sep=|\r\nOur texts, 2024|\r\n|\r\n{sheet('|')}|\r\n\r\n".encode()),
    "joined.csv": sheet() + "id,text\n",
    "binary.parquet": parquet(text=[text.encode() for text in TEXTS]),
    "two-streams.arrow": arrow(TEXTS[:2]) + arrow(TEXTS[2:]),
    "legacy.arrow": arrow(TEXTS, use_legacy_format=True),
}


@pytest.mark.parametrize("name", FILES)
def test_an_ordinary_file_is_read(name):
    assert texts_of(name, FILES[name]) == TEXTS


@pytest.mark.parametrize("kind", range(16))
def test_a_zstd_file_may_begin_with_any_skippable_frame(kind):
    frame = bytes([0x50 + kind]) + b"\x2a\x4d\x18\x03\0\0\0abc"
    assert texts_of("in.jsonl.zst", frame + zstd.compress(jsonl().encode())) == TEXTS


def test_a_folder_with_one_object_in_each_file():
    write({"d/a.json": json.dumps({"text": "a"}, indent=4), "d/b.json": '{"id": 1,\r\n "text": "b"}'})
    assert build(None, "d") == ["a", "b"]


def test_long_cells_single_columns_and_unquoted_cells():
    assert texts_of("long.csv", "text,id\n" + "x" * 500_000 + ",1\n") == ["x" * 500_000]
    assert texts_of("one.csv", 'text\na, b; c\n"d\r\ne"\n') == ["a, b; c", "d\ne"]
    assert build('id\ttext\n1\t"Go," she said\n', "raw.tsv", input_format="unquoted-tsv") == ['"Go," she said']


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "id,body\n1,a\n", "no header with the columns .*id,body"),
        ("a.csv", "text,text\na,b\n", "2 columns are named"),
        ("a.csv", "Text\nid,text\n1,a\n", "line 1 or line 2"),
        ("a.csv", 'id,text\n1,"a\nb"\n2,c, d\n', "line 4: it has 3 cells"),
        ("a.csv", 'id,text\n1,a\n2,"b\n3,c\n', "line 3: a quoted cell is broken"),
        ("a.csv", b"id,text\n1,caf\xe9\n", "line 2: it is not UTF-8"),
        ("a.parquet", parquet(text=[b"a", b"\xff"]), "row 2: it is not UTF-8"),
        ("a.parquet", parquet(text=["a"]) + parquet(text=["b"]), "several files joined"),
        ("a.arrow", arrow(["a"], pyarrow.ipc.new_file) * 2, "several files joined"),
        ("a.arrow", arrow(["a"], use_legacy_format=True)[:-4], "lacks its end marker"),
        ("a.txt", POINTER, "Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_could_be_misread_is_refused(name, content, cause):
    with pytest.raises(mx.CorpusError, match=cause):
        texts_of(name, content)


def test_strings_have_no_keys():
    with pytest.raises(mx.CorpusError, match="a string, which has no keys"):
        build('["a"]', "in.json", json_keys="body")


def test_a_field_is_read_whatever_lies_beside_it():
    kind = pyarrow.struct({"at": pyarrow.timestamp("ns"), "text": pyarrow.string()})
    pages = pyarrow.array([{"at": 1, "text": "a"}, None, {"at": 2**63 - 1, "text": "b"}], kind)
    assert build(parquet(page=pages), "in.parquet", json_keys="page.text", on_error="skip") == ["a", "b"]
    assert build(arrow(pages), "in.arrow", json_keys="text.text", on_error="skip") == ["a", "b"]


def test_the_memory_for_parquet_follows_bytes_and_not_rows():
    write({"in.parquet": parquet(text=["x" * 1_000_000] * 200)})
    (task,) = chunks.plan_tasks(["in.parquet"], "auto", 4 << 20)
    before = pyarrow.total_allocated_bytes()
    tracemalloc.start()
    held = [pyarrow.total_allocated_bytes() - before for _ in chunks.read_chunks(task, ReadOptions(), 4 << 20)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(held) >= 40 and max(held) + peak < 30e6


def test_clutter_is_left_out_and_listed():
    clutter = {
        "d/LICENSE.txt": "Apache",
        "d/README.md": "About",
        "d/readme.txt": "About",
        "d/SHA256SUMS.txt": "0 a.jsonl",
        "d/dataset_infos.json": "{}",
        "d/_delta_log/00000.json": '{"add": {}}',
        "d/a.jsonl.gz": gzip.compress(jsonl(["a"]).encode()),
        "d/b.txt": POINTER,
        "d/counts.csv": "file,rows\n",
    }
    write({"d/a.jsonl": jsonl(["a"]), "d/license.jsonl": jsonl(["b"]), **clutter})
    with pytest.warns(UserWarning, match="Not reading 9 other files") as caught:
        assert build(None, "d") == ["a", "b"]
    assert all(name in str(caught[0].message) for name in clutter)
    with pytest.warns(UserWarning, match="because they are named.*LICENSE.txt.*a.jsonl.gz"):
        (summary,) = mx.build_corpus(["d/LICENSE.txt", "d/a.jsonl", "d/a.jsonl.gz"], "named", tokenizer="bytes")
    assert texts_in(summary.prefix) == ["Apache", "a", "a"]


def test_namesakes_that_differ_are_both_read_and_a_cut_one_gives_way():
    write({"d/a.jsonl": jsonl(["a"]), "d/a.jsonl.gz": gzip.compress(jsonl(["b", "c"]).encode())})
    with pytest.warns(UserWarning, match="Reading both"):
        assert build(None, "d") == ["a", "b", "c"]
    write({"d/a.jsonl": jsonl(["b"])})
    with pytest.warns(UserWarning, match="Not reading 1"):
        assert build(None, "d", "second") == ["b", "c"]


def test_inputs_in_the_home_folder(monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    write({"home/raw [1]/a.csv": "text\na\n"})
    assert build(None, "~/raw [1]") == build(None, "~/raw [1]/a.csv", "second") == ["a"]
