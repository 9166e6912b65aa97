"""What the files of a tokenizer's folder come to. test_like_transformers.py has the same rules against their source."""

import json
import os
import shutil
from pathlib import Path

import msgspec
import pytest
import sentencepiece
import xxhash

import megatron_ext as mx
from megatron_ext.preprocess import parts
from tests.helpers import command, process
from tests.preprocess.folders import (
    BYTES,
    END,
    PIECES,
    added,
    encode,
    gpt2_files,
    load,
    sentencepiece_model,
    template,
    tokenizer_json,
    write_folder,
)
from tests.preprocess.support import jsonl

CONFIG, MAP, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
ENGINES = ["fastokens", "tokenizers"]


def preprocess(texts, *flags, tokenizer="t", prefix="out"):
    """The documents and the warnings."""
    if texts:
        Path("in.jsonl").write_text(jsonl(texts))
    status, output = command(
        f"preprocess --input in.jsonl --workers 1 --overwrite --output-prefix {prefix} --tokenizer {tokenizer}", *flags
    )
    assert status == 0, output
    warnings = [line for line in output.splitlines() if line.startswith("Warning: ")]
    return [each.tolist() for each in mx.Corpus(f"{prefix}_text_document")], warnings


def chat_folder():
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "eos_token": "<|im_end|>"}
    tokens = {"<|im_end|>": PIECES, "<tool>": PIECES + 1}
    return write_folder({"tokenizer.model": sentencepiece_model("llama"), CONFIG: config, ADDED: tokens})


def test_a_sentencepiece_folder_has_its_start_end_and_added_tokens():
    chat_folder()
    the_work = sentencepiece.SentencePieceProcessor(model_file="t/tokenizer.model").encode("the Work ü")
    documents, warnings = preprocess(["the Work ü", "the Work ü<tool>"], "--append-eod")
    assert documents == [[1, *the_work, PIECES], [1, *the_work, PIECES + 1, PIECES]]
    assert warnings == []
    assert mx.Corpus("out_text_document").tokenizer["vocab_size"] == PIECES + 2
    assert "the Work ü<tool><|im_end|>" in command("inspect out_text_document --documents 1")[1]


def test_a_file_that_is_named_stands_alone_and_the_settings_beside_it_are_mentioned():
    chat_folder()
    the_work = sentencepiece.SentencePieceProcessor(model_file="t/tokenizer.model").encode("the Work")
    documents, (warning,) = preprocess(["the Work"], "--append-eod", tokenizer="t/tokenizer.model")
    assert documents == [[*the_work, 2]] and "Name the folder t " in warning

    write_folder({"tokenizer.json": tokenizer_json(), ADDED: {"<a>": 258}}, "j")
    documents, (warning,) = preprocess(["<a>"], tokenizer="j/tokenizer.json")
    assert documents == [list(b"<a>")] and "Name the folder j " in warning


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("main", [{"tokenizer.json": tokenizer_json()}, gpt2_files()], ids=["json", "gpt2"])
@pytest.mark.parametrize(
    "settings",
    [
        {CONFIG: {"eos_token": "<a>", "added_tokens_decoder": {"257": added(END), "258": added("<a>")}}},
        {CONFIG: {"eos_token": "<a>"}, ADDED: {"<a>": 258}},
        {MAP: {"eos_token": {"content": "<a>"}}, ADDED: {"<a>": 258}},
    ],
)
def test_a_token_counts_whichever_file_adds_it(main, settings, engine):
    tokenizer = load(write_folder(main | settings), engine=engine)
    assert encode(tokenizer, ["x<a>th"]) == [[ord("x"), 258, 256]]
    assert (tokenizer.eod_token, tokenizer.vocab_size, tokenizer.warnings) == (258, 259, [])


@pytest.mark.parametrize(
    ("settings", "end", "warning"),
    [
        (
            {CONFIG: {"eos_token": END}, MAP: {"eos_token": "<a>"}, ADDED: {"<a>": 258}},
            258,
            f"is 258 ('<a>'), but tokenizer_config.json names 257 ('{END}')",
        ),
        (
            {CONFIG: {"eos_token": END}, "config.json": {"eos_token_id": 65}},
            257,
            f"is 257 ('{END}'), but config.json names 65 ('A')",
        ),
        ({CONFIG: {"eos_token": "<|endoftxet|>"}}, 258, "258 ('<|endoftxet|>') is in no vocabulary"),
        ({"config.json": {"eos_token_id": 65}}, 65, "65 ('A') is no special token"),
        ({ADDED: {"<a>": 300}}, 257, "'<a>' has id 258, though added_tokens.json says 300"),
        (
            {CONFIG: {"added_tokens_decoder": {"257": added(END)}}, ADDED: {"<a>": 258}},
            257,
            "'<a>' (258) of added_tokens.json is no added token",
        ),
        (
            {CONFIG: {"add_bos_token": True, "bos_token": END}},
            257,
            f"puts nothing before each text. Its bos_token is 257 ('{END}')",
        ),
        ({ADDED: {"<a>": 258}, "config.json": {"vocab_size": 258}}, 257, "does not hold the token 258 ('<a>')"),
    ],
)
def test_files_that_disagree_give_a_warning_with_the_tokens_text(settings, end, warning):
    write_folder({"tokenizer.json": tokenizer_json(), **settings})
    documents, warnings = preprocess(["x"], "--append-eod")
    assert documents == [[ord("x"), end]]
    assert len(warnings) == 1 and warning in warnings[0]


@pytest.mark.parametrize(
    ("config", "ids", "warning"),
    [
        ({"tokenizer_class": "GPTNeoXTokenizer"}, [120], f"puts 257 ('{END}') around each text, but GPTNeoX"),
        ({"tokenizer_class": "RobertaTokenizer", "cls_token": END, "sep_token": END}, [257, 120, 257], "but Roberta"),
        ({"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, [257, 32, 120], "differ in add_prefix_space"),
    ],
)
def test_a_class_that_overrules_tokenizer_json_gives_a_warning(config, ids, warning):
    main = tokenizer_json(post_processor=template(start=(END, 257)))
    tokenizer = load(write_folder({"tokenizer.json": main, CONFIG: config}))
    assert encode(tokenizer, ["x"]) == [ids] and warning in " ".join(tokenizer.warnings)


@pytest.mark.parametrize(
    ("file", "content"),
    [(CONFIG, b"{"), (MAP, b"[1]"), (ADDED, {"<a>": "one"}), (CONFIG, {"added_tokens_decoder": {"x": 1}})],
)
def test_broken_settings_are_refused_by_name(file, content):
    with pytest.raises(mx.ConfigError, match=file):
        load(write_folder({"tokenizer.json": tokenizer_json(), file: content}))


def test_settings_as_an_editor_saves_them():
    for encoding in ("utf-8-sig", "utf-16"):
        config = '{\r\n\t"eos_token": "th"\r\n}\r\n\r\n'.encode(encoding)
        assert load(write_folder({"tokenizer.json": tokenizer_json(), CONFIG: config})).eod_token == 256


def test_an_end_token_that_the_tokenizer_adds_itself_is_doubled_with_a_warning():
    write_folder({"spiece.model": sentencepiece_model("t5"), CONFIG: {"tokenizer_class": "T5Tokenizer"}})
    the_work = sentencepiece.SentencePieceProcessor(model_file="t/spiece.model").encode("the Work")
    documents, (warning,) = preprocess(["the Work"], "--append-eod")
    assert documents == [[*the_work, 1, 1]] and "1 ('</s>')" in warning and "twice" in warning
    assert preprocess(None) == preprocess(None, "--append-eod --no-special-tokens") == ([[*the_work, 1]], [])


@pytest.mark.parametrize("engine", ENGINES)
def test_special_tokens_that_texts_spell_are_counted_or_kept_as_text(engine, small_tasks):
    write_folder({"tokenizer.json": tokenizer_json(post_processor=template(start=(END, 257))), ADDED: {"<a>": 258}})
    texts = [f"x{END}<a>{END}", "x"] * 20
    for given in (texts, None):  # the second job is up to date
        documents, (warning,) = preprocess(given, "--append-eod --engine", engine)
        assert documents[0] == [257, ord("x"), 257, 258, 257, 257]
        assert ": 40 in all" in warning and f"257 ('{END}')" in warning and "--split-special-tokens" in warning
    documents, warnings = preprocess(None, "--append-eod --split-special-tokens --engine", engine)
    assert documents[0] == [257, ord("x"), *END.encode(), 258, *END.encode(), 257] and warnings == []


def test_spelled_tokens_are_counted_in_parts_that_hold_no_count(monkeypatch):
    write_folder({"tokenizer.json": tokenizer_json()})
    Path("in.jsonl").write_text(jsonl([f"x{END}", "x"]))
    mx.build_corpus("in.jsonl", "out", tokenizer="t", append_eod=True, task=(0, 1), workers=1)
    (path,) = Path("out.parts").glob("*.part")
    part = parts.read_part(path)
    with monkeypatch.context() as as_released:
        as_released.setattr(parts, "PartRecord", lambda **fields: msgspec.structs.replace(part.record, spelled=None))
        parts.write_part(path, [parts.KeyTokens(part.documents("uint16"))], digest=part.record.digest, skipped=[])
    assert parts.read_part(path).record.spelled is None
    (summary,) = mx.build_corpus("in.jsonl", "out", tokenizer="t", append_eod=True, join=True)
    assert summary.spelled_special_tokens == 1


@pytest.mark.parametrize("engine", ["auto", *ENGINES])
def test_an_added_token_leaves_no_gap(engine):
    write_folder({"tokenizer.json": tokenizer_json([(END, 300)], vocabulary=BYTES | {"th": 256})})
    documents, warnings = preprocess([f"x{END}"], "--append-eod --engine", engine)
    assert documents == [[ord("x"), 257, 257]]
    assert mx.Corpus("out_text_document").tokenizer["vocab_size"] == 258
    assert f"'{END}' has id 257, though tokenizer.json says 300" in warnings[0]


def test_offline_the_cache_need_not_hold_files_that_are_not_used():
    commit = "a" * 40
    cached = {"tokenizer.json": tokenizer_json(), CONFIG: {"eos_token": END}}
    listed = {name: {"size": 1, "blob_id": commit} for name in [*cached, *gpt2_files()]}
    write_folder(cached, f"hub/models--some--model/snapshots/{commit}")
    write_folder({"main": commit.encode()}, "hub/models--some--model/refs")
    write_folder({f"{commit}.json": {"format_version": 1, "files": listed}}, "hub/models--some--model/trees")
    Path("in.jsonl").write_text(jsonl(["x"]))
    offline = os.environ | {"HF_HUB_CACHE": os.path.abspath("hub"), "HF_HUB_OFFLINE": "1"}
    done = process("preprocess --input in.jsonl --output-prefix out --tokenizer some/model --append-eod", env=offline)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr
    assert mx.Corpus("out_text_document")[0].tolist() == [ord("x"), 257]


def test_settings_that_change_no_id_keep_the_digest_that_receipts_hold():
    config = {"tokenizer_class": "GPT2Tokenizer", "added_tokens_decoder": {"257": added(END, normalized=True)}}
    write_folder({"tokenizer.json": tokenizer_json(), CONFIG: config, MAP: {"pad_token": END}})
    preprocess(["x"])
    digest = json.loads(Path("out.receipt.json").read_text())["tokenizer"]["digest"]
    assert digest[:-2] == xxhash.xxh3_128_hexdigest(Path("t/tokenizer.json").read_bytes())
    assert mx.Corpus("out_text_document").tokenizer.keys() == {"name", "merge_file", "vocab_size", "digest"}


@pytest.mark.parametrize(
    ("main", "settings", "options"),
    [
        ("tokenizer.json", {ADDED: {"<a>": 258}}, {}),
        ("tokenizer.json", {}, {"split_special_tokens": True}),
        ("tokenizer.model", {CONFIG: {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}}, {}),
    ],
)
def test_work_with_other_ids_is_not_joined(main, settings, options):
    write_folder({main: tokenizer_json() if main == "tokenizer.json" else sentencepiece_model("llama")})
    Path("in.jsonl").write_text(jsonl([f"<a>{END}"]))
    mx.build_corpus("in.jsonl", "out", tokenizer="t", task=(0, 1), workers=1)
    write_folder(settings)
    with pytest.raises(mx.CorpusError, match="not done with these inputs and options"):
        mx.build_corpus("in.jsonl", "out", tokenizer="t", join=True, **options)


def test_a_corpus_from_the_main_file_alone_is_still_decoded_and_blended():
    """That is how release 0.1.0 read every folder."""
    write_folder({"tokenizer.json": tokenizer_json()})
    preprocess(["an earlier text"], prefix="old")
    shutil.copytree("t", "u")
    preprocess(["a later text"], prefix="new", tokenizer=write_folder({ADDED: {"<a>": 258}}))
    preprocess(None, prefix="other", tokenizer=write_folder({ADDED: {"<b>": 258}}, "u"))
    assert "an earlier text" in command("inspect old_text_document --documents 0")[1]

    old, new, other = (mx.GPTDataset(mx.Corpus(f"{name}_text_document"), 4) for name in ("old", "new", "other"))
    with pytest.warns(UserWarning, match="different settings"):
        mx.Blend({"old": old, "new": new})
    with pytest.warns(UserWarning, match="different settings"):
        assert command("merge old_text_document new_text_document --output-prefix all")[0] == 0
    assert mx.Corpus("all").tokenizer["vocab_size"] == 259
    with pytest.raises(mx.CorpusError, match="different tokenizers"):
        mx.Blend({"old": old, "new": new, "other": other})
