import json
from pathlib import Path

import megatron_ext as mx

TEXTS = [f'document {n}: ü \u2028 \x85 "q" \\ [{{,\n日本語 🙂 ' + "x" * (n * 7 % 90) for n in range(100)]


def jsonl(texts=TEXTS, end="\n", **extra):
    return "".join(json.dumps({"text": text, **extra}, ensure_ascii=False) + end for text in texts)


def texts_in(prefix):
    return [bytes(document.tolist()).decode() for document in mx.Corpus(prefix)]


def build(data, name="in.jsonl", prefix="out", **options):
    """Preprocess `data` with the bytes tokenizer, and return the texts that arrived."""
    if data is not None:
        Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
    return texts_in(mx.build_corpus(name, prefix, tokenizer="bytes", **{"workers": 1, **options})[0].prefix)


def pair_bytes(prefix):
    return [Path(f"{prefix}_text_document{suffix}").read_bytes() for suffix in (".bin", ".idx")]
