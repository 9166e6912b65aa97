import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import sentencepiece
import tokenizers

import megatron_ext as mx
from megatron_ext.preprocess.tokenize import files as tokenizer_files
from megatron_ext.preprocess.tokenize.base import Encoded, TokenizerSpec
from megatron_ext.preprocess.tokenize.digits import DigitEngine
from megatron_ext.preprocess.tokenize.load import load_tokenizer
from tests.helpers import ROOT, command
from tests.preprocess.support import TEXTS, jsonl

pytestmark = pytest.mark.hub
SAMPLES = [*TEXTS[:9], "a <|endoftext|> </s> b", " 12345  \t\n\n", " " * 5000, (ROOT / "LICENSE").read_text()]
GPT2, SMOL, T5, ROBERTA = (
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
    "FacebookAI/roberta-base",
)


def folder(name):
    try:
        return tokenizer_files.find(name).parent
    except mx.ConfigError as error:
        if "the hub did not give it" not in str(error):
            raise
        pytest.skip(str(error))


def reference(name, special=True):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder(name) / "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return [list(tokenizer.encode(text, add_special_tokens=special).ids) for text in SAMPLES]


def ids(tokenizer, prefix="out", **options):
    Path("in.jsonl").write_text(jsonl(SAMPLES))
    return [
        each.tolist()
        for each in mx.Corpus(mx.build_corpus("in.jsonl", prefix, tokenizer=tokenizer, **options)[0].prefix)
    ]


@pytest.mark.parametrize(("name", "end"), [(GPT2, 50256), (SMOL, 2), (T5, 1), (ROBERTA, 2)])
def test_ids_equal_the_reference_and_the_end_token_is_the_tokenizers_own(name, end):
    expected = [[*each, end] for each in reference(name)]
    assert ids(name, append_eod=True) == expected


def test_special_tokens_can_be_left_out():
    assert ids(folder(ROBERTA), special_tokens=False) == reference(ROBERTA, False) != reference(ROBERTA)


@pytest.mark.parametrize("engine", ["fastokens", "tokenizers"])
def test_truncation_and_padding_in_the_file_are_off(engine):
    settings = json.loads((folder(GPT2) / "tokenizer.json").read_text())
    settings["truncation"] = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    settings["padding"] = {"strategy": {"Fixed": 64}, "direction": "Right", "pad_to_multiple_of": None}
    settings["padding"] |= {"pad_id": 0, "pad_type_id": 0, "pad_token": "!"}
    Path("mine.json").write_text(json.dumps(settings))
    assert ids("mine.json", engine=engine, append_eod=True) == [[*each, 50256] for each in reference(GPT2)]


def test_blends_need_one_vocabulary_from_whatever_files():
    assert ids(folder(GPT2) / "vocab.json", "a", merge_file=folder(GPT2) / "merges.txt") == ids(folder(GPT2), "b")
    ids("bytes", "c")
    a, b, c = (mx.GPTDataset(mx.Corpus(f"{name}_text_document"), 8) for name in "abc")
    assert len(mx.Blend({"a": a, "b": b})) == 2 * len(a)
    with pytest.raises(mx.CorpusError, match="different tokenizers"):
        mx.Blend({"a": a, "c": c})
    with pytest.raises(mx.CorpusError, match="different tokenizers"):
        mx.Plan(a, mx.BatchSchedule.constant(1), "1 step", valid=c)
    assert SAMPLES[9] in command("inspect a_text_document --documents 9")[1]


def test_sentencepiece():
    model = sentencepiece.SentencePieceProcessor(model_file=str(folder(T5) / "spiece.model"))
    assert ids(folder(T5) / "spiece.model", append_eod=True) == [[*each, 1] for each in model.encode(SAMPLES) if each]


def test_a_difference_between_the_engines_stops_the_job():
    tokenizer = load_tokenizer(TokenizerSpec(str(folder(GPT2)), engine="fastokens"))
    tokens, lengths = tokenizer.encode(SAMPLES)
    tokenizer.cross_check(SAMPLES, Encoded(tokens, lengths))
    with pytest.raises(mx.CorpusError, match="different ids"):
        tokenizer.cross_check(SAMPLES, Encoded(tokens + 1, lengths))


def test_no_code_runs_and_no_end_token_is_guessed():
    Path("t").mkdir()
    shutil.copy(folder("google-bert/bert-base-uncased") / "tokenizer.json", "t")
    Path("t/tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["code.T", null]}}')
    Path("t/code.py").write_text("open('ran', 'w')")
    assert ids("t")[0][0] == 101 and not Path("ran").exists()
    with pytest.raises(mx.ConfigError, match="--eod-token"):
        ids("t", append_eod=True)
    with pytest.raises(mx.ConfigError, match="no tokenizer file"):
        ids("./missing.json")


def test_megatrons_command_line():
    Path("in.jsonl").write_text(jsonl(SAMPLES))
    tool = [sys.executable, ROOT / "tools/preprocess_data.py", "--input", "in.jsonl", "--output-prefix", "m"]
    tool += ["--tokenizer-type", "GPT2BPETokenizer", "--vocab-file", folder(GPT2) / "vocab.json", "--append-eod"]
    tool += ["--merge-file", folder(GPT2) / "merges.txt", "--workers", "2", "--partitions", "2"]
    assert "fastokens" in subprocess.run(tool, capture_output=True, text=True, check=True).stderr
    assert [each.tolist() for each in mx.Corpus("m_text_document")] == [[*each, 50256] for each in reference(GPT2)]
    refused = subprocess.run([*tool, "--split-sentences"], capture_output=True, text=True)
    assert refused.returncode == 2 and "does not support --split-sentences" in refused.stderr


def test_a_normalizer_follows_the_references_unicode_tables():
    settings = json.loads((folder(GPT2) / "tokenizer.json").read_text())
    Path("nfc.json").write_text(json.dumps(settings | {"normalizer": {"type": "NFC"}}))
    texts = ["\u0c1c\u0c4d\u0c3c", "\u0628\u08d3\u0650", "a\u07fd\u0323"]  # marks from Unicode 11 and 14
    chosen, expected = (
        load_tokenizer(TokenizerSpec("nfc.json", engine=each)).encode(texts) for each in ("auto", "tokenizers")
    )
    assert chosen[0].tolist() == expected[0].tolist()


def test_a_folder_without_tokenizer_json_must_be_gpt2s():
    shutil.copytree(folder(GPT2), "t", ignore=shutil.ignore_patterns("tokenizer.json"))
    assert ids("t") == reference(GPT2)
    Path("t/tokenizer_config.json").write_text('{"add_bos_token": true}')
    assert ids("t", "started") == [[50256, *each] for each in reference(GPT2)]
    Path("t/tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    with pytest.raises(mx.ConfigError, match="not GPT-2's .Qwen2Tokenizer"):
        ids("t")


def test_digits_and_other_numerals_are_split_as_the_reference_splits_them():
    rng = random.Random(0)
    pieces = [*"0179aZ'.  \n\t²½٣Ⅳ〇一é🙂𝟘\U00011f50\U0001ccf0", "'s", "<|im_end|>", "<|im_", "  "]
    texts = ["".join(rng.choices(pieces, k=rng.randint(1, 12))) for _ in range(3000)]
    fast, slow = (load_tokenizer(TokenizerSpec(str(folder(SMOL)), engine=each)) for each in ("auto", "tokenizers"))
    assert isinstance(fast._fast, DigitEngine)  # or the reference would be compared with itself
    chosen, expected = fast.encode(texts), slow.encode(texts)
    assert [each.tolist() for each in chosen] == [each.tolist() for each in expected]
