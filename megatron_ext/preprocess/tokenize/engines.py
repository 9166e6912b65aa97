"""The two libraries that run a tokenizer.json. Each is imported only when it is needed."""

import functools
from abc import ABC, abstractmethod
from typing import Any, Self

import msgspec
import numpy as np

from megatron_ext.preprocess.tokenize.base import Encoded, lengths_of


def reference_version() -> str:
    """The version of the `tokenizers` library."""
    import tokenizers

    return str(tokenizers.__version__)


def with_bpe_type(tokenizer_json: bytes) -> bytes:
    """Name the model's type in a BPE file that omits it, such as GPT-2's. Both libraries would parse that twice."""
    fields = msgspec.json.decode(tokenizer_json, type=dict[str, msgspec.Raw])
    model = b'{"type":"BPE",' + bytes(fields["model"]).removeprefix(b"{")
    return msgspec.json.encode({**fields, "model": msgspec.Raw(model)})


class LoadedEngine(ABC):
    """A tokenizer.json in one of the libraries, with truncation and padding off."""

    @abstractmethod
    def __init__(self, tokenizer_json: bytes, special_tokens: bool, split_special_tokens: bool) -> None: ...

    @classmethod
    @functools.lru_cache(maxsize=2)  # one of each library
    def load(cls, tokenizer_json: bytes, special_tokens: bool, split_special_tokens: bool) -> Self:
        """The last tokenizer stays loaded: a script's next corpus starts at once, and no job waits to free it."""
        return cls(tokenizer_json, special_tokens, split_special_tokens)


class ReferenceEngine(LoadedEngine):
    """The `tokenizers` library, 0.23 or 1.0. It defines the right ids.

    Attributes:
        is_compiled: It is version 1.0, which is far faster than 0.23.
    """

    def __init__(self, tokenizer_json: bytes, special_tokens: bool, split_special_tokens: bool = False) -> None:
        import tokenizers

        tokenizer: Any  # its methods depend on the version
        tokenizer = tokenizers.Tokenizer.from_str(tokenizer_json.decode())
        self.is_compiled = hasattr(tokenizer, "compile")
        if self.is_compiled:
            tokenizer.truncation = None
            tokenizer.padding = None
            tokenizer = tokenizer.compile()
        else:
            tokenizer.no_truncation()
            tokenizer.no_padding()
            tokenizer.encode_special_tokens = split_special_tokens
        self._tokenizer = tokenizer
        self._split_special_tokens = split_special_tokens
        self._special_tokens = special_tokens

    def encode(self, texts: list[str]) -> Encoded:
        """The tokens of the texts."""
        if not self.is_compiled:
            encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=self._special_tokens)
            return Encoded.from_rows([each.ids for each in encodings])
        encodings = self._tokenizer.encode_batch(
            texts, add_special_tokens=self._special_tokens, encode_special_tokens=self._split_special_tokens
        )
        rows = [np.from_dlpack(each.ids_dlpack) for each in encodings]
        return Encoded(np.concatenate(rows), lengths_of(rows))

    def decode(self, ids: list[int]) -> str:
        """The text of the tokens, special ones included."""
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))


class FastEngine(LoadedEngine):
    """The `fastokens` library. It raises ValueError for a tokenizer or a text that it cannot handle."""

    def __init__(self, tokenizer_json: bytes, special_tokens: bool, split_special_tokens: bool) -> None:
        import fastokens

        self._tokenizer = fastokens.Tokenizer.from_json_str(tokenizer_json.decode())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._split_special_tokens = split_special_tokens
        self._special_tokens = special_tokens

    def encode(self, texts: list[str]) -> Encoded:
        """The tokens of the texts."""
        ids, offsets = self._tokenizer.encode_batch_flat(texts, self._special_tokens, self._split_special_tokens)
        lengths = np.diff(np.frombuffer(offsets, np.uint64)).astype(np.int64)
        return Encoded(np.frombuffer(ids, np.uint32), lengths)
