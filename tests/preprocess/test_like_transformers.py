"""Generated folders, read by us and by transformers."""

import random
from pathlib import Path

import pytest

from tests.preprocess.folders import (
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

transformers = pytest.importorskip("transformers", reason="needs transformers, which needs tokenizers below 0.24")

FOLDERS = 45
NEW = ["<|im_end|>", "<pad2>", "<tool>", "[X]"]
TEXTS = ["the Work", " the  Work \n", "ü 日本 12", "a</s>b <s> c", f"a{END} b", "x <extra_id_0> y", "<unk><pad>"]
TEXTS += [text for token in NEW for text in (token, f"the{token}the", f"the {token} the ")]

KINDS = {
    "plain": ("PreTrainedTokenizerFast", 258),
    "gpt2": ("GPT2Tokenizer", 258),
    "gpt2 files": ("GPT2Tokenizer", 258),
    "llama model": ("LlamaTokenizer", PIECES),
    "t5 model": ("T5Tokenizer", PIECES + 100),
}
"""The class, and the size without new tokens."""


def main_files(rng, kind, tokens, starts):
    if kind == "llama model":
        return {"tokenizer.model": sentencepiece_model("llama")}
    if kind == "t5 model":
        return {"spiece.model": sentencepiece_model("t5")}
    if kind == "gpt2 files":
        return gpt2_files()
    options = {"post_processor": template(start=(END, 257))} if starts else {}
    return {"tokenizer.json": tokenizer_json([(END, 257), *tokens], **options)} | rng.choice([{}, gpt2_files()])


def any_folder(rng, kind):
    """Each file says what it likes."""
    name, size = KINDS[kind]

    def some_tokens():
        return [(text, size + number) for number, text in enumerate(rng.sample(NEW, rng.randint(0, 3)))]

    def roles():
        chosen = {role: rng.choice(NEW) for role in ("bos_token", "eos_token", "pad_token") if rng.random() < 0.4}
        if rng.random() < 0.3 and kind != "t5 model":
            chosen["additional_special_tokens"] = rng.sample(NEW, 2)
        return chosen

    files = main_files(rng, kind, some_tokens(), rng.random() < 0.3)
    config = {"tokenizer_class": name, **roles()}
    for key in ("add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "split_special_tokens"):
        if rng.random() < 0.3:
            config[key] = rng.random() < 0.5
    if rng.random() < 0.4:
        config["added_tokens_decoder"] = {
            number: added(text, rng.random() < 0.5, lstrip=rng.random() < 0.3, rstrip=rng.random() < 0.3)
            for text, number in some_tokens()
        }
    files["tokenizer_config.json"] = config
    if rng.random() < 0.5:
        files["special_tokens_map.json"] = roles()
    if rng.random() < 0.5:
        gap = rng.choice([0, 0, 40])
        files["added_tokens.json"] = {text: number + gap for text, number in some_tokens()}
    return files


def consistent_folder(rng, kind):
    """Any of the files are there, and they say the same."""
    name, size = KINDS[kind]
    tokens = [(text, size + number) for number, text in enumerate(rng.sample(NEW, rng.randint(0, 3)))]
    own = {"llama model": ("</s>", 2), "t5 model": ("</s>", 1)}.get(kind, (END, 257))
    end, end_id = rng.choice([own, *tokens])
    starts = kind != "t5 model" and rng.random() < 0.5
    files = main_files(rng, kind, tokens, starts)
    config = {"tokenizer_class": name, "eos_token": end, "add_bos_token": starts}
    if kind == "plain":
        config["bos_token"] = END
    if rng.random() < 0.5:
        sentinels = [(f"<extra_id_{99 - n}>", PIECES + n) for n in range(100) if kind == "t5 model"]
        config["added_tokens_decoder"] = {number: added(text) for text, number in [own, *sentinels, *tokens]}
    if rng.random() < 0.5 or not ("added_tokens_decoder" in config or "tokenizer.json" in files):
        files["added_tokens.json"] = dict(tokens)
    if rng.random() < 0.5:
        files["special_tokens_map.json"] = {"eos_token": end}
    if rng.random() < 0.5:
        files["config.json"] = {"eos_token_id": end_id, "vocab_size": size + 8}
    return files | {"tokenizer_config.json": config}


def compare(folder):
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    ours = load(folder)
    settings = {each.name: each.read_text() for each in Path(folder).glob("*token*_*.json")}
    assert encode(ours, TEXTS) == theirs(TEXTS).input_ids, (folder, settings)
    assert ours.vocab_size == len(theirs), (folder, settings)
    if theirs.eos_token_id is not None:  # where it has none, we look further
        assert ours.eod_token == theirs.eos_token_id, (folder, settings)
    return ours, theirs


@pytest.mark.parametrize("kind", KINDS)
def test_any_folder_gives_the_ids_end_token_and_size_of_transformers(kind):
    for seed in range(FOLDERS):
        compare(write_folder(any_folder(random.Random(seed), kind), f"t{seed}"))


@pytest.mark.parametrize(
    ("kind", "name", "model_type"),
    [
        *[("plain", f"{family}Tokenizer", None) for family in ("GPTNeoX", "Qwen2", "Roberta", "Llama")],
        *[("plain", "GPT2Tokenizer", model_type) for model_type in ("gpt_bigcode", "qwen2")],
        *[("llama model", "LlamaTokenizer", model_type) for model_type in ("llama", "mistral", "phi3")],
        ("gpt2 files", "RobertaTokenizer", None),
        ("gpt2 files", None, "gpt2"),
        ("llama model", None, "llama"),
        ("t5 model", None, "t5"),
        ("plain", None, None),
    ],
)
def test_the_class_comes_from_either_file_of_settings(kind, name, model_type):
    for seed in range(FOLDERS // 3):
        files = any_folder(random.Random(seed), kind)
        config = files.pop("tokenizer_config.json")
        if name == "Qwen2Tokenizer" or model_type == "qwen2":
            config.pop("add_prefix_space", None)  # it would show that this class splits text in its own way
        if name:
            files["tokenizer_config.json"] = config | {"tokenizer_class": name}
        if model_type:
            files["config.json"] = {"model_type": model_type}
        compare(write_folder(files, f"t{seed}"))


@pytest.mark.parametrize("kind", ["llama model", "t5 model"])
def test_settings_that_are_changed_after_transformers_has_saved_a_folder(kind):
    first = write_folder(consistent_folder(random.Random(0), kind))
    transformers.AutoTokenizer.from_pretrained(first).save_pretrained("saved")
    saved = {"tokenizer.json": Path("saved/tokenizer.json").read_bytes()}
    for seed in range(FOLDERS // 3):
        files = any_folder(random.Random(seed), kind)
        files["tokenizer_config.json"].pop("legacy", None)  # a way of splitting, in which we follow tokenizer.json
        compare(write_folder(files | saved, f"t{seed}"))


@pytest.mark.parametrize("kind", KINDS)
def test_consistent_folders_give_no_warning_and_nor_does_what_transformers_saves(kind):
    for seed in range(FOLDERS // 3):
        ours, theirs = compare(write_folder(consistent_folder(random.Random(seed), kind), f"t{seed}"))
        assert ours.warnings == [], seed
        theirs.save_pretrained(f"saved{seed}")
        saved, _ = compare(f"saved{seed}")
        assert saved.warnings == [] and saved.vocabulary_digest == ours.vocabulary_digest, seed
