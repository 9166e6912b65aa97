import bz2
import gzip
import io
import json
import lzma
import random
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from backports import zstd

import megatron_ext as mx
from megatron_ext.preprocess.read import chunks, formats, lines
from megatron_ext.preprocess.read.base import ReadOptions
from megatron_ext.preprocess.read.inputs import list_files
from tests.preprocess.support import TEXTS, build, jsonl, texts_in

HALVES = [jsonl(TEXTS[:40]).encode(), jsonl(TEXTS[40:]).encode()]
ARRAY = json.dumps([{"text": text, "tags": [1, {"a": "]"}]} for text in TEXTS], indent=1)


def table(write):
    data = pyarrow.table({"id": range(100), "text": TEXTS})
    write(data, buffer := io.BytesIO())
    return buffer.getvalue()


def ipc(new):
    def write(data, sink):
        with new(sink, data.schema) as writer:
            writer.write_table(data, 30)

    return table(write)


def checked_zstd(data):
    return zstd.compress(data, options={zstd.CompressionParameter.checksum_flag: 1})


FILES = {
    "bom.jsonl": jsonl().encode("utf-8-sig"),
    "joined-boms.jsonl": b"".join(b"\xef\xbb\xbf" + half for half in HALVES),
    "crlf.jsonl": jsonl(end="\r\n"),
    "cr.jsonl": jsonl(end="\r"),
    "blank.jsonl": "\n" + jsonl(end="\n \n\n"),
    "unfinished.json": jsonl()[:-1],
    "nan.jsonl": jsonl(score=float("nan")),
    "utf16.jsonl": jsonl(end="\r\n").encode("utf-16"),
    "utf16be-no-mark.jsonl": jsonl().encode("utf-16-be"),
    "utf32.jsonl": jsonl().encode("utf-32"),
    "array.json": ARRAY,
    "array-utf16.json.gz": gzip.compress(ARRAY.encode("utf-16")),
    "members.jsonl.gz": b"".join(map(gzip.compress, HALVES)),
    "members.jsonl.bz2": b"".join(map(bz2.compress, HALVES)),
    "members.jsonl.xz": bytes(4).join(map(lzma.compress, HALVES)),
    "frames.jsonl.zst": b"".join(map(checked_zstd, HALVES)),
    "t.parquet": table(lambda data, sink: pyarrow.parquet.write_table(data, sink, 30, write_page_checksum=True)),
    "file.arrow": ipc(pyarrow.ipc.new_file),
    "stream.arrow": ipc(pyarrow.ipc.new_stream),
}


def read_here(name):
    """The readers alone, without worker processes."""
    options = ReadOptions(max_document_bytes=1 << 20)
    texts = []
    for task in chunks.plan_tasks([name], "auto", 512):
        for chunk in chunks.read_chunks(task, options, 512):
            texts += [document[0][0] for batch in chunks.parse_chunk(chunk, options) for document in batch.documents]
    return texts


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_clean_result(name, small_tasks):
    assert build(FILES[name], name, workers=2) == TEXTS


@pytest.mark.parametrize("read_size", [1, 7, 64])
def test_records_may_straddle_any_read(read_size, monkeypatch):
    monkeypatch.setattr(lines, "READ_BYTES", read_size)
    for name in ("array.json", "crlf.jsonl", "blank.jsonl"):
        Path(name).write_bytes(FILES[name].encode())
        assert read_here(name) == TEXTS


@pytest.mark.parametrize(
    "name", [name for name in FILES if name.endswith(("gz", "bz2", "xz", "zst", "parquet", "arrow", "array.json"))]
)
def test_damaged_files_give_an_error_or_the_right_texts(name):
    data, rng = FILES[name].encode() if name == "array.json" else FILES[name], random.Random(0)
    has_checksums = not name.endswith(("arrow", "array.json"))
    for trial in range(60):
        place = rng.randrange(8, len(data))
        flipped = data[:place] + bytes([data[place] ^ 1 << rng.randrange(8)]) + data[place + 1 :]
        Path(name).write_bytes(flipped if trial % 2 else data[:place])
        try:
            texts = read_here(name)
        except mx.CorpusError as error:
            assert name in str(error)
        else:
            whole_first_member = texts == TEXTS[:40] and not trial % 2
            assert texts == TEXTS or whole_first_member or (trial % 2 and not has_checksums and len(texts) == 100)


def test_garbage_in_jsonl_is_named_or_parsed_as_python_parses_it():
    rng, data = random.Random(0), jsonl(TEXTS[:12]).encode()
    for _ in range(300):
        place = rng.randrange(8, len(data))
        damaged = (
            data[:place] + rng.choice([b"", b'"', b"\\", b"\n", b"\0", b"\xff", b"}", b"\\ud800"]) + data[place + 1 :]
        )
        Path("in.jsonl").write_bytes(damaged)
        try:
            expected = [json.loads(line)["text"].encode().decode() for line in damaged.splitlines() if line]
        except (ValueError, KeyError):
            with pytest.raises(mx.CorpusError, match="in.jsonl, line"):
                read_here("in.jsonl")
        else:
            assert read_here("in.jsonl") == expected


BAD_LINES = {
    b'{"text": "cut': "not one JSON value",
    b'{"body": "x"}': "no key 'text'",
    b'{"text": null}': "is null",
    b'{"text": 5}': "not a text",
    b'"text"': "not a JSON object",
    b'{"text": "\\ud83d"}': "lone surrogate",
    b'{"text": "caf\xe9"}': "not UTF-8",
    b'{"text": "x", "a": ' + b"[" * 300 + b"]" * 300 + b"}": "nested deeper",
    b"[" * 4900 + b"]" * 4900: "nested deeper",
    b'{"text": "' + b"x" * 30_000 + b'"}': "limit of 10000 bytes",
}


@pytest.mark.parametrize("name", ["in.jsonl", "in.jsonl.gz"])
@pytest.mark.parametrize("line", BAD_LINES, ids=BAD_LINES.values())
def test_a_bad_line_is_refused_or_skipped_and_listed(line, name, small_tasks):
    data = jsonl(TEXTS[:70]).encode() + line + b"\n" + jsonl(TEXTS[70:]).encode()
    data = gzip.compress(data) if name.endswith("gz") else data
    with pytest.raises(mx.CorpusError, match=f"{name}, line 71: .*{BAD_LINES[line]}"):
        build(data, name, max_document_bytes=10_000)
    assert not list(Path().glob("out_*"))
    assert build(None, name, max_document_bytes=10_000, on_error="skip") == TEXTS
    (listed,) = map(json.loads, Path("out.skipped.jsonl").read_text().splitlines())
    assert (Path(listed["file"]).name, listed["line"]) == (name, 71)


def test_an_endless_line_is_refused_without_being_read():
    with open("in.jsonl", "wb") as file:
        file.write(b'{"text": "')
        file.truncate(8 << 30)
    limited = "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (2 << 30,) * 2)"
    script = f"{limited}; from megatron_ext.cli import main; sys.exit(main())"
    arguments = [
        "preprocess",
        "--input",
        "in.jsonl",
        "--output-prefix",
        "out",
        "--tokenizer",
        "bytes",
        "--workers",
        "2",
    ]
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, timeout=60)
    assert result.returncode == 2 and "line 1: it is larger than the limit" in result.stderr


@pytest.mark.parametrize(
    ("unit", "expected"), [("file", ["a\nb\n\n \nc\n"]), ("paragraph", ["a\nb", "c"]), ("line", ["a", "b", "c"])]
)
def test_plain_text(unit, expected):
    assert build("a\r\nb\r\n\r\n \r\nc\r\n".encode("utf-16"), "in.txt", text_unit=unit) == expected


def test_files_folders_and_globs_come_in_a_stable_order():
    for name in ("z.jsonl", "d/b.jsonl", "d/a/x.jsonl", "d/.hidden.jsonl", "d/README.md", "g2.jsonl", "g1.jsonl"):
        Path(name).parent.mkdir(exist_ok=True, parents=True)
        Path(name).write_text(jsonl([name]))
    for _ in range(2):  # the second run finds the first one's outputs in the folder
        with pytest.warns(UserWarning, match="Not reading .* other files in d"):
            (summary,) = mx.build_corpus(["z.jsonl", "d", "g*.jsonl"], "d/out", tokenizer="bytes")
        assert texts_in(summary.prefix) == ["z.jsonl", "d/a/x.jsonl", "d/b.jsonl", "g1.jsonl", "g2.jsonl"]
    for names, cause in ((["z.jsonl", "*.jsonl"], "twice"), (["nothing*"], "no input file")):
        with pytest.raises(mx.CorpusError, match=cause):
            mx.build_corpus(names, "out", tokenizer="bytes")


def test_end_tokens_empty_documents_and_sentences():
    Path("in.jsonl").write_text(jsonl(["\x05\x06", "", "\x07", ["a", "", "b"], []]))
    (summary,) = mx.build_corpus("in.jsonl", "out", tokenizer="bytes", append_eod=True, eod_token=0)
    corpus = mx.Corpus("out_text_document")
    assert [each.tolist() for each in corpus] == [[5, 6, 0], [7, 0], [97, 98, 0]]
    assert corpus.pair.lengths.tolist() == [3, 2, 1, 2]
    assert (summary.documents, summary.tokens, summary.empty_documents) == (3, 8, 2)


def test_two_keys_give_two_complete_pairs():
    Path("in.jsonl").write_text(jsonl(meta={"title": "t"}))
    mx.build_corpus("in.jsonl", "out", tokenizer="bytes", json_keys=["text", "meta.title"])
    assert (texts_in("out_text_document"), texts_in("out_meta.title_document")) == (TEXTS, ["t"] * 100)


def test_what_could_hide_many_documents_is_never_skipped():
    array = (
        json.dumps([{"text": f"item {n}."} for n in range(100)])
        .replace("item 10.", 'a " b')
        .replace("item 90.", 'a " b')
    )
    with pytest.raises(mx.CorpusError, match="line 1: it is not one JSON value"):
        build(array, "in.json", on_error="skip")
    with pytest.raises(mx.CorpusError, match="in.jsonl.gz is empty"):
        build(b"", "in.jsonl.gz", on_error="skip")


def test_jsonl_under_a_text_name_is_not_taken_for_one_document():
    with pytest.raises(mx.CorpusError, match="looks like JSONL"):
        build(jsonl(), "in.txt")
    with pytest.raises(mx.ConfigError, match="plain text, which has no keys"):
        build('{"content": "a"}\n', "in.txt", json_keys="content")
    assert build(jsonl(), "in.txt", input_format="jsonl") == TEXTS
    assert build(None, "in.txt", input_format="text", max_document_bytes=10**13, overwrite=True) == [jsonl()]


@pytest.mark.filterwarnings("ignore:Not reading")
def test_a_glob_passes_over_our_outputs_and_unfinished_copies():
    Path("a.parts/_temporary").mkdir(parents=True)
    for name in ("a.parts/in.jsonl", "a.parts/_temporary/in.jsonl"):
        Path(name).write_text(jsonl())
    assert build(None, "a.parts/*", "a.parts/out") == build(None, "a.parts/*", "a.parts/out") == TEXTS


def test_items_of_an_array_are_read_and_skipped_as_lines_of_jsonl_are():
    items = [b'{"text": "a", "score": NaN}', b'{"text": "\\ud83d b"}', b'{"text": "caf\xe9"}', b"12", b'{"text": "b"}']
    array = b"[\n" + b",\n".join(items) + b"\n]\n"
    assert build(array, "in.json", on_error="skip") == ["a", "b"]
    listed = [json.loads(line) for line in Path("out.skipped.jsonl").read_text().splitlines()]
    assert [each["line"] for each in listed] == [3, 4, 5]
    assert "lone surrogate" in listed[0]["reason"] and "not UTF-8" in listed[1]["reason"]


def test_an_item_that_never_ends_is_refused_at_the_limit(monkeypatch):
    monkeypatch.setattr(lines, "READ_BYTES", 1000)
    Path("in.json").write_text('[{"text": "a"},\n{"text": "' + "x" * (5 << 20))
    with pytest.raises(mx.CorpusError, match="in.json, line 2: .* limit of 1048576 bytes"):
        read_here("in.json")


def test_a_new_format_is_one_entry_of_the_table(monkeypatch):
    shouted = formats.InputFormat(
        endings=(".shout",),
        matches=lambda path, head: path.endswith(".shout"),
        read=lines.read,
        parse=lambda record, options: [[record.decode().upper()]],
    )
    table = {"shout": shouted, **formats.FORMATS}
    monkeypatch.setattr(formats, "FORMATS", table)
    monkeypatch.setattr(chunks, "FORMATS", table)
    Path("d").mkdir()
    Path("d/a.shout").write_text("a\nb\n")
    (path,) = list_files(["d"], print).files
    assert read_here(path) == ["A", "B"]
