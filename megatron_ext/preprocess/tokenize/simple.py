"""The tokenizers that have only one way to run: bytes, and SentencePiece."""

import itertools
from pathlib import Path

import numpy as np
import xxhash

from megatron_ext.errors import ConfigError
from megatron_ext.preprocess.tokenize import files
from megatron_ext.preprocess.tokenize.base import Encoded, Tokenizer, TokenizerSpec, lengths_of, vocabulary_digest
from megatron_ext.preprocess.tokenize.outline import AddedToken
from megatron_ext.preprocess.tokenize.settings import read_settings


class ByteTokenizer(Tokenizer):
    """UTF-8 bytes are ids 0 to 255, and 256 ends a document."""

    engine = "bytes"
    vocab_size = 257
    eod_token = 256
    vocabulary_digest = "bytes"
    files_digest = "bytes"

    def __init__(self, spec: TokenizerSpec) -> None:
        self.spec = spec

    def encode(self, texts: list[str]) -> Encoded:
        rows = [text.encode() for text in texts]
        return Encoded(np.frombuffer(b"".join(rows), np.uint8), lengths_of(rows))

    def decode(self, ids: list[int]) -> str:
        pieces = [b"<eod>" if token == self.eod_token else bytes([token]) for token in ids]
        return b"".join(pieces).decode(errors="replace")

    def token_text(self, token: int) -> str | None:
        return self.decode([token]) if 0 <= token < self.vocab_size else None

    def as_json(self) -> bytes:
        """GPT-2's alphabet, with no merges. It spells a printable byte as itself, and the others from U+0100 on."""
        others = itertools.count(0x100)
        is_printable = [chr(byte).isprintable() and chr(byte) != " " for byte in range(256)]
        vocab = {chr(byte if is_printable[byte] else next(others)): byte for byte in range(256)}
        return files.byte_level_json(vocab, [], [AddedToken(self.eod_token, "<eod>", special=True)])


class SentencePieceTokenizer(Tokenizer):
    """A .model file on its own, as Megatron runs it: nothing is added, and no text becomes a special token."""

    def __init__(self, spec: TokenizerSpec, path: Path) -> None:
        try:
            import sentencepiece
        except ImportError:
            raise ConfigError(f"{path} needs the sentencepiece package: pip install sentencepiece") from None
        data = files.read_bytes(path)
        model = sentencepiece.SentencePieceProcessor()
        try:
            model.LoadFromSerializedProto(data)
        except (RuntimeError, OSError, ValueError) as error:
            raise ConfigError(f"{path} is not a SentencePiece model: {error}") from None
        self._model = model
        self._path = path
        self.spec = spec
        self.engine = f"sentencepiece {sentencepiece.__version__}"
        self.vocab_size = len(model)
        self.eod_token = model.eos_id() if model.eos_id() >= 0 else None
        self.vocabulary_digest = vocabulary_digest({model.id_to_piece(token): token for token in range(len(model))})
        self.files_digest = xxhash.xxh3_128_hexdigest(data)
        if path.name in files.MAIN_FILES and self._folder_adds_tokens(path.parent):
            self.warnings = [files.SETTINGS_UNUSED.format(path=path)]

    def as_json(self) -> bytes:
        from megatron_ext.preprocess.tokenize.from_sentencepiece import standing_alone

        return standing_alone(self._path)

    def _folder_adds_tokens(self, folder: Path) -> bool:
        try:
            settings = read_settings(folder)
        except ConfigError:  # they are not needed
            return False
        has_more = any(number >= self.vocab_size for number in settings.numbered)
        return bool(has_more or settings.add_bos_token or settings.add_eos_token)

    def encode(self, texts: list[str]) -> Encoded:
        return Encoded.from_rows(self._model.encode(texts, num_threads=1))

    def decode(self, ids: list[int]) -> str:
        return str(self._model.decode(ids))

    def token_text(self, token: int) -> str | None:
        return str(self._model.id_to_piece(token)) if 0 <= token < self.vocab_size else None
