"""Tiny tokenizer folders, which need neither a hub nor transformers."""

import io
import json
from functools import cache
from pathlib import Path

import sentencepiece

from megatron_ext.preprocess.tokenize.base import TokenizerSpec
from megatron_ext.preprocess.tokenize.load import load_tokenizer
from tests.helpers import ROOT

END = "<|endoftext|>"
PIECES = 400
"""The size of each SentencePiece model. Its first pieces are <unk>, <s> and </s>; T5's are <pad>, </s> and <unk>."""

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTES = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + number): byte for number, byte in enumerate(_OTHERS)}
"""GPT-2's alphabet, with each byte as its own id."""
VOCABULARY = BYTES | {"th": 256, END: 257}

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def added(content, special=True, **switches):
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    return {"content": content, "special": special, **plain, **switches}


def template(start=None, end=None):
    """A post-processor. Each side is a token's text and id."""
    first, last = ([{"SpecialToken": {"id": side[0], "type_id": 0}}] if side else [] for side in (start, end))
    single = [*first, {"Sequence": {"id": "A", "type_id": 0}}, *last]
    tokens = {text: {"id": text, "ids": [number], "tokens": [text]} for text, number in filter(None, (start, end))}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": tokens}


def tokenizer_json(tokens=((END, 257),), post_processor=_BYTE_LEVEL, vocabulary=VOCABULARY):
    return {
        "version": "1.0",
        "added_tokens": [{"id": number, **added(text)} for text, number in tokens],
        "pre_tokenizer": _BYTE_LEVEL,
        "post_processor": post_processor,
        "decoder": _BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [["t", "h"]]},
    }


def gpt2_files():
    return {"vocab.json": VOCABULARY, "merges.txt": b"#version: 0.2\nt h\n"}


@cache
def sentencepiece_model(kind):
    """A model that is trained as that of "llama" or "t5"."""
    options = {"model_type": "unigram", "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    if kind == "llama":
        options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
        options["remove_extra_whitespaces"] = False
    lines = iter((ROOT / "LICENSE").read_text().splitlines())
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=PIECES, minloglevel=2, num_threads=1, **options
    )
    return model.getvalue()


def write_folder(files, name="t"):
    """Each file's content is bytes, or a value to write as JSON."""
    Path(name).mkdir(parents=True, exist_ok=True)
    for file, content in files.items():
        Path(name, file).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return name


def load(name, **options):
    return load_tokenizer(TokenizerSpec(str(name), **options))


def encode(tokenizer, texts):
    encoded = tokenizer.encode(texts)
    return [encoded.row(number).tolist() for number in range(len(texts))]
