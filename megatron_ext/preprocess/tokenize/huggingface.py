"""A tokenizer.json. The `tokenizers` library is the reference, and fastokens runs where it is the faster."""

import os
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from megatron_ext.errors import ConfigError, CorpusError
from megatron_ext.preprocess.tokenize import digits, files
from megatron_ext.preprocess.tokenize.base import ONE_THREAD, Encoded, Tokenizer, TokenizerSpec, vocabulary_digest
from megatron_ext.preprocess.tokenize.engines import FastEngine, ReferenceEngine, reference_version
from megatron_ext.preprocess.tokenize.outline import Outline

_CHECKED_CHARACTERS = 2048


class HuggingFaceTokenizer(Tokenizer):
    """The engines take most of the start-up time, so they are loaded on first use."""

    def __init__(self, spec: TokenizerSpec, path: Path) -> None:
        self.spec = spec
        self._path = path
        if spec.merge_file or path.name == "vocab.json":
            self._json = files.gpt2_json(path, Path(spec.merge_file or path.with_name("merges.txt")))
        else:
            self._json = files.read_bytes(path)
        try:
            outline = msgspec.json.decode(self._json, type=Outline)
            vocab = outline.vocabulary()
            self.vocab_size = max(vocab.values()) + 1
        except ValueError as error:
            raise ConfigError(
                f"{path} is not a tokenizer.json ({error}). A GPT-2 vocabulary needs its merge file."
            ) from None
        if outline.model.dropout:
            raise ConfigError(f"{path} has BPE dropout, so no two runs would agree. Set its model.dropout to null.")
        self._splits_like_gpt2 = outline.splits_like_gpt2()
        self._splits_digits_first = digits.applies_to(outline)
        self.eod_token = files.end_token(path, vocab, [token.content for token in outline.added_tokens])
        self.vocabulary_digest = vocabulary_digest(vocab)
        # 0.23 and 1.0 have different Unicode tables, so the work of one must not be joined with that of the other.
        major_version, _, _ = reference_version().partition(".")
        self.files_digest = f"{xxhash.xxh3_128_hexdigest(self._json)}-{major_version}"

    @cached_property
    def _reference(self) -> ReferenceEngine:
        try:
            return ReferenceEngine(self._json, self.spec.special_tokens)
        except Exception as error:
            raise ConfigError(f"tokenizers {reference_version()} cannot load {self._path}: {error}") from None

    @cached_property
    def _fast(self) -> FastEngine | None:
        """None if the reference does the work itself."""
        if not self._wants_fastokens():
            return None
        engine = digits.DigitEngine if self._splits_digits_first else FastEngine
        try:
            return engine(self._json, self.spec.special_tokens)
        except (ImportError, ValueError) as error:
            if self.spec.engine == "auto":
                return None
            raise ConfigError(f"fastokens cannot run {self._path}: {error}. Use the engine 'auto'.") from None

    def _wants_fastokens(self) -> bool:
        """fastokens beats tokenizers 0.23 wherever it loads, and 1.0 with GPT-2's or SmolLM2's way of splitting.

        Neither of those has a normalizer. fastokens normalises by 0.23's Unicode tables, which 1.0 has replaced, and
        they differ on marks that are too rare for the cross-check to meet.
        """
        reference = self._reference  # under any engine, so that a file that it cannot load is refused at once
        if self.spec.engine != "auto":
            return self.spec.engine == "fastokens"
        return not reference.is_compiled or self._splits_like_gpt2 or self._splits_digits_first

    def prepare(self) -> None:
        self.engine = f"tokenizers {reference_version()}"
        if self._fast:
            self.engine = f"fastokens, cross-checked against {self.engine}"
        if ONE_THREAD.items() <= os.environ.items():  # or else this would start threads, and workers could not fork
            self.cross_check(["a"], self.encode(["a"]))  # each engine sets up tables at its first call

    def encode(self, texts: list[str]) -> Encoded:
        if self._fast is None:
            return self._reference.encode(texts)
        try:
            return self._fast.encode(texts)
        except ValueError:  # a limit of its regex engine, which the reference may not share
            return self._reference.encode(texts)

    def cross_check(self, texts: list[str], encoded: Encoded) -> None:
        """The sample is the middle text, and the first that is not ASCII; of a long one, its start."""
        if self._fast is None:
            return
        middle = len(texts) // 2
        first_beyond_ascii = next((number for number, text in enumerate(texts) if not text.isascii()), middle)
        for number in {middle, first_beyond_ascii}:
            text = texts[number]
            ids = encoded.row(number)
            if len(text) > _CHECKED_CHARACTERS:
                text = text[:_CHECKED_CHARACTERS]
                ids = self.encode([text]).ids
            if not np.array_equal(ids, self._reference.encode([text]).ids):
                raise CorpusError(
                    f"fastokens and tokenizers give different ids for the text that begins {text[:60]!r}. "
                    "Run again with --engine tokenizers."
                )

    def decode(self, ids: list[int]) -> str:
        return self._reference.decode(ids)
