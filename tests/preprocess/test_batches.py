"""A chunk is tokenized batch by batch, by engines that stay loaded. Neither may show in the corpus."""

import json
import random
from pathlib import Path

import pytest

import megatron_ext as mx
from megatron_ext.preprocess.read import chunks
from megatron_ext.preprocess.read.base import ReadOptions
from megatron_ext.preprocess.tokenize.base import Encoded
from megatron_ext.preprocess.tokenize.documents import DocumentEncoder
from megatron_ext.preprocess.tokenize.engines import FastEngine
from megatron_ext.preprocess.worker import Preprocessor, TasksRequest
from tests.preprocess.folders import END, encode, load, tokenizer_json, write_folder
from tests.preprocess.support import jsonl

ENGINES = ["fastokens", "tokenizers"]


def batches_in_one_chunk(name):
    size = chunks.chunk_bytes([name])
    (task,) = chunks.plan_tasks([name], "auto", size)
    (chunk,) = chunks.read_chunks(task, ReadOptions(), size)
    return len(list(chunks.parse_chunk(chunk, ReadOptions(on_error="skip"))))


def test_keys_and_counts_add_up_over_the_batches_of_a_chunk():
    draw = random.Random(0)

    def texts():
        return [draw.choice(["", END, "x" * draw.randrange(4000)]) for _ in range(draw.randrange(4))]

    records = [{"a": texts(), "b": texts()} if n % 100 else None for n in range(1700)]
    Path("in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    assert batches_in_one_chunk("in.jsonl") > 2
    folder = write_folder({"tokenizer.json": tokenizer_json()})
    summaries = mx.build_corpus(
        "in.jsonl", "out", tokenizer=folder, json_keys=["a", "b"], append_eod=True, on_error="skip", workers=1
    )
    for key, summary in zip("ab", summaries, strict=True):
        documents = ["".join(record[key]) for record in records if record]
        expected = [[{"x": ord("x"), "$": 257}[c] for c in text.replace(END, "$") + "$"] for text in documents if text]
        assert [document.tolist() for document in mx.Corpus(summary.prefix)] == expected
        assert summary.empty_documents == documents.count("")
        assert summary.spelled_special_tokens == sum(text.count(END) for text in documents)
    listed = [json.loads(line)["line"] for line in Path("out.skipped.jsonl").read_text().splitlines()]
    assert listed == list(range(1, 1700, 100))


def test_a_loss_mask_stays_with_its_tokens_over_the_batches_of_a_chunk():
    lengths = range(1, 2400, 7)
    records = [{"prompt": "q" * n, "completion": "A" * n, "notes": "-" * 6000} for n in lengths]
    Path("in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    assert batches_in_one_chunk("in.jsonl") > 2
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    folder = write_folder({"tokenizer.json": tokenizer_json(), "tokenizer_config.json": {"chat_template": template}})
    (summary,) = mx.build_corpus("in.jsonl", "out", tokenizer=folder, chat=True, workers=1)
    corpus = mx.Corpus(summary.prefix)
    assert [corpus[n][corpus.loss_mask(n)].tolist() for n in range(len(lengths))] == [[65] * n + [257] for n in lengths]


def test_wrong_ids_late_in_a_chunk_stop_the_job(monkeypatch):
    right = FastEngine.encode

    def wrong_for_y(engine, texts):
        ids, lengths = right(engine, texts)
        return Encoded(ids + (ids == ord("y")), lengths)

    monkeypatch.setattr(FastEngine, "encode", wrong_for_y)
    Path("in.jsonl").write_text(jsonl(["x" * 1000] * 1500 + ["y" * 1000] * 2000))
    tokenizer = load(write_folder({"tokenizer.json": tokenizer_json()}), engine="fastokens")
    preprocessor = Preprocessor("out", ReadOptions(), DocumentEncoder(tokenizer, False, None), 4 << 20)
    preprocessor.folder.mkdir()
    with pytest.raises(mx.CorpusError, match="different ids for the text that begins 'yyy"):
        list(preprocessor.handle(TasksRequest(chunks.plan_tasks(["in.jsonl"], "auto", 4 << 20))))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_changed_file_or_option_is_not_served_by_the_last_engine(engine):
    main = tokenizer_json()
    folder = write_folder({"tokenizer.json": main})
    assert encode(load(folder, engine=engine), ["th", END]) == [[256], [257]]
    assert encode(load(folder, engine=engine, split_special_tokens=True), [END]) == [list(END.encode())]
    main["model"]["merges"] = []
    write_folder({"tokenizer.json": main})
    assert encode(load(folder, engine=engine), ["th", END]) == [list(b"th"), [257]]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_model_that_names_no_type_is_bpe_and_its_file_is_kept_as_written(engine):
    main = tokenizer_json()
    del main["model"]["type"]
    written = json.dumps(main, indent=2).encode()
    tokenizer = load(write_folder({"tokenizer.json": written}), engine=engine)
    assert encode(tokenizer, ["the"]) == [[256, ord("e")]]
    assert tokenizer.as_json() == written
