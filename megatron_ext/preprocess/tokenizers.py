"""Tokenizers behind one interface, each encoding a batch of texts into one flat array."""

import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from megatron_ext.errors import ConfigError, CorpusError, one_of
from megatron_ext.preprocess import digits, tokenizer_files
from megatron_ext.preprocess.pool import ONE_THREAD

ENGINES = ("auto", "fastokens", "tokenizers")
Encoded = tuple[NDArray[Any], NDArray[np.int64]]  # all ids, and the number for each text
_CHECKED_CHARACTERS = 2048


@dataclass(frozen=True)
class TokenizerSpec:
    name: str
    merge_file: str | None = None
    special_tokens: bool = True
    engine: str = "auto"
    file: Path | None = None  # what `name` was found to be, so that workers need not ask the hub again

    def load(self) -> "Tokenizer":
        one_of("engine", self.engine, ENGINES)
        path = None if self.name == "bytes" else self.file or tokenizer_files.find(self.name)
        spec = replace(self, file=path)
        if path is None or (path.suffix == ".model" and not self.merge_file):
            if self.engine != "auto" or self.merge_file:
                raise ConfigError(f"the tokenizer {self.name!r} has no choice of engine and no merge file.")
            return Bytes(spec) if path is None else SentencePiece(spec, path)
        return HuggingFace(spec, path)


class Tokenizer(ABC):
    spec: TokenizerSpec
    engine: str
    vocab_size: int
    eod_token: int | None
    vocabulary_digest: str  # equal where ids mean the same, whatever files the tokenizer came from
    files_digest: str

    @abstractmethod
    def encode(self, texts: list[str]) -> Encoded: ...

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    def prepare(self) -> None:  # noqa: B027
        """Do the loading that workers can share."""

    def cross_check(self, texts: list[str], encoded: Encoded) -> None:  # noqa: B027
        """Stop if a sample of `encoded` is not what the reference gives."""

    def describe(self) -> dict[str, Any]:
        """For the sidecar."""
        name, merges = self.spec.name, self.spec.merge_file
        return {
            "name": os.path.abspath(name) if name != "bytes" and os.path.exists(name) else name,
            "merge_file": merges and os.path.abspath(merges),
            "vocab_size": self.vocab_size,
            "digest": self.vocabulary_digest,
        }


def _flatten(rows: Sequence[Sequence[int]]) -> Encoded:
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return np.fromiter(itertools.chain.from_iterable(rows), np.int32, int(lengths.sum())), lengths


def _digest(vocab: dict[str, int]) -> str:
    return xxhash.xxh3_128_hexdigest(
        msgspec.msgpack.encode([sorted(vocab, key=vocab.__getitem__), sorted(vocab.values())])
    )


class Bytes(Tokenizer):
    """UTF-8 bytes are ids 0 to 255, and 256 ends a document."""

    def __init__(self, spec: TokenizerSpec) -> None:
        self.spec, self.vocab_size, self.eod_token = spec, 257, 256
        self.engine = self.vocabulary_digest = self.files_digest = "bytes"

    def encode(self, texts: list[str]) -> Encoded:
        rows = [text.encode() for text in texts]
        return np.frombuffer(b"".join(rows), np.uint8), np.fromiter(map(len, rows), np.int64, len(rows))

    def decode(self, ids: list[int]) -> str:
        return b"".join(bytes([n]) if n < 256 else b"<eod>" for n in ids).decode(errors="replace")


class SentencePiece(Tokenizer):
    def __init__(self, spec: TokenizerSpec, path: Path) -> None:
        try:
            import sentencepiece
        except ImportError:
            raise ConfigError(f"{path} needs the sentencepiece package: pip install sentencepiece") from None
        data = tokenizer_files.read_bytes(path)
        try:
            self._model = model = sentencepiece.SentencePieceProcessor()
            model.LoadFromSerializedProto(data)
        except (RuntimeError, OSError, ValueError) as error:
            raise ConfigError(f"{path} is not a SentencePiece model: {error}") from None
        self.spec, self.engine, self.vocab_size = spec, f"sentencepiece {sentencepiece.__version__}", len(model)
        self.eod_token = model.eos_id() if model.eos_id() >= 0 else None
        self.vocabulary_digest = _digest({model.id_to_piece(n): n for n in range(len(model))})
        self.files_digest = xxhash.xxh3_128_hexdigest(data)

    def encode(self, texts: list[str]) -> Encoded:
        return _flatten(self._model.encode(texts, num_threads=1))

    def decode(self, ids: list[int]) -> str:
        return str(self._model.decode(ids))


def _library() -> Any:
    import tokenizers

    return tokenizers


def _load_reference(tokenizer_json: bytes) -> Any:
    tokenizer = _library().Tokenizer.from_str(tokenizer_json.decode())
    if hasattr(tokenizer, "compile"):  # 1.0
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]
    dropout: float | None = None


class _Outline(msgspec.Struct):
    model: _Model
    added_tokens: list[dict[str, Any]] = []
    normalizer: dict[str, Any] | None = None
    pre_tokenizer: dict[str, Any] | None = None


class HuggingFace(Tokenizer):
    """A tokenizer.json. The `tokenizers` library is the reference, and fastokens runs where it is the faster."""

    def __init__(self, spec: TokenizerSpec, path: Path) -> None:
        self.spec, self._path = spec, path
        self._cutter: digits.NumeralCutter | None = None
        if spec.merge_file or path.name == "vocab.json":
            self._json = tokenizer_files.gpt2_json(path, Path(spec.merge_file or path.with_name("merges.txt")))
        else:
            self._json = tokenizer_files.read_bytes(path)
        try:
            outline = msgspec.json.decode(self._json, type=_Outline)
            added = {token["content"]: token["id"] for token in outline.added_tokens}
            listed = outline.model.vocab
            vocab = (listed if isinstance(listed, dict) else {p: n for n, (p, _) in enumerate(listed)}) | added
            self.vocab_size = max(vocab.values()) + 1
        except (ValueError, KeyError, TypeError) as error:
            raise ConfigError(
                f"{path} is not a tokenizer.json ({error}). A GPT-2 vocabulary needs its merge file."
            ) from None
        if outline.model.dropout:
            raise ConfigError(f"{path} has BPE dropout, so no two runs would agree. Set its model.dropout to null.")
        self._like_gpt2 = (outline.pre_tokenizer or {}).get("type") == "ByteLevel" and not outline.normalizer
        self.eod_token = tokenizer_files.end_token(path, vocab, list(added))
        self.vocabulary_digest = _digest(vocab)
        # 0.23 and 1.0 have different Unicode tables, so the work of one must not be joined with that of the other.
        self.files_digest = f"{xxhash.xxh3_128_hexdigest(self._json)}-{_library().__version__.partition('.')[0]}"

    @cached_property
    def _reference(self) -> Any:
        try:
            return _load_reference(self._json)
        except Exception as error:
            raise ConfigError(f"tokenizers {_library().__version__} cannot load {self._path}: {error}") from None

    @cached_property
    def _fast(self) -> Any:
        """fastokens beats tokenizers 0.23 wherever it loads, and 1.0 with GPT-2's or SmolLM2's way of splitting.

        It normalises by 0.23's Unicode tables, which 1.0 has replaced; they differ on marks too rare for a sample.
        """
        slow_reference = hasattr(self._reference, "encode_batch_fast")
        if self.spec.engine == "tokenizers":
            return None
        quicker = None if self._like_gpt2 else digits.without_digit_step(self._json)
        if self.spec.engine == "auto" and not (slow_reference or self._like_gpt2 or quicker):
            return None
        try:
            import fastokens

            tokenizer = fastokens.Tokenizer.from_json_str((quicker or self._json).decode())
        except (ImportError, ValueError) as error:
            if self.spec.engine == "auto":
                return None
            raise ConfigError(f"fastokens cannot run {self._path}: {error}. Use the engine 'auto'.") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if quicker:
            self._cutter = digits.NumeralCutter(_load_reference(digits.PROBE))
        return tokenizer

    def prepare(self) -> None:
        reference = f"tokenizers {_library().__version__}"
        self.engine = reference if self._fast is None else f"fastokens, cross-checked against {reference}"
        if ONE_THREAD.items() <= os.environ.items():  # or else this would start threads, and workers could not fork
            self.cross_check(["a"], self.encode(["a"]))  # each engine sets up tables at its first call

    def encode(self, texts: list[str]) -> Encoded:
        if self._fast is None:
            return self._encode_by_reference(texts)
        parts, firsts = self._cutter.cut(texts) if self._cutter else (texts, slice(None))
        try:
            ids, offsets = self._fast.encode_batch_flat(parts, self.spec.special_tokens)
        except ValueError:  # a limit of its regex engine, which the reference may not share
            return self._encode_by_reference(texts)
        return np.frombuffer(ids, np.uint32), np.diff(np.frombuffer(offsets, np.uint64)[firsts]).astype(np.int64)

    def _encode_by_reference(self, texts: list[str]) -> Encoded:
        special = self.spec.special_tokens
        if hasattr(self._reference, "encode_batch_fast"):
            return _flatten([row.ids for row in self._reference.encode_batch_fast(texts, add_special_tokens=special)])
        rows = [
            np.from_dlpack(row.ids_dlpack) for row in self._reference.encode_batch(texts, add_special_tokens=special)
        ]
        return np.concatenate(rows), np.fromiter(map(len, rows), np.int64, len(rows))

    def cross_check(self, texts: list[str], encoded: Encoded) -> None:
        """The sample is the middle text, and the first that is not ASCII; of a long one, its start."""
        if self._fast is None:
            return
        ids, lengths = encoded
        for number in {
            len(texts) // 2,
            next((n for n, text in enumerate(texts) if not text.isascii()), len(texts) // 2),
        }:
            text, start = texts[number][:_CHECKED_CHARACTERS], lengths[:number].sum()
            got = ids[start : start + lengths[number]] if text == texts[number] else self.encode([text])[0]
            if not np.array_equal(got, self._encode_by_reference([text])[0]):
                raise CorpusError(
                    f"fastokens and tokenizers give different ids for the text that begins {text[:60]!r}. "
                    "Run again with --engine tokenizers."
                )

    def decode(self, ids: list[int]) -> str:
        return str(self._reference.decode(ids, skip_special_tokens=False))
