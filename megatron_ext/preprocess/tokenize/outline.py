"""The fields of a tokenizer.json that we look at ourselves. The libraries read the whole file."""

from typing import NamedTuple

import msgspec


class Frame(NamedTuple):
    """The ids that a tokenizer puts around each text by itself."""

    start: tuple[int, ...] = ()
    end: tuple[int, ...] = ()

    @property
    def ids(self) -> tuple[int, ...]:
        """Those of both sides."""
        return self.start + self.end


class AddedToken(msgspec.Struct, frozen=True):
    """A token that is found in the text before anything is split. The switches change where it matches."""

    id: int
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


class Reference(msgspec.Struct, frozen=True):
    """An entry of a template: the name of a special token, or "A" for the text."""

    id: str


class TemplateToken(msgspec.Struct, frozen=True):
    """What a special token of a template stands for."""

    ids: list[int]


class Step(msgspec.Struct, frozen=True):
    """A normalizer, a pre-tokenizer or a post-processor."""

    type: str = ""
    pretokenizers: list["Step"] = []
    individual_digits: bool | None = None
    add_prefix_space: bool | None = None
    prepend_scheme: str | None = None
    processors: list["Step"] = []
    single: list[dict[str, Reference]] = []
    special_tokens: dict[str, TemplateToken] = {}
    cls: tuple[str, int] | None = None
    sep: tuple[str, int] | None = None

    def has(self, kind: str) -> bool:
        """Whether this pre-tokenizer, or one within it, is of that type."""
        return self.type == kind or any(step.has(kind) for step in self.pretokenizers)

    def adds_prefix_space(self) -> bool | None:
        """Whether this pre-tokenizer, or the last within it, begins a text with a space. None if it has no switch."""
        if self.pretokenizers:
            return self.pretokenizers[-1].adds_prefix_space()
        if self.prepend_scheme:
            return self.prepend_scheme != "never"
        return self.add_prefix_space

    def frame(self) -> Frame:
        """What this post-processor puts around a text."""
        if self.cls and self.sep:
            return Frame((self.cls[1],), (self.sep[1],))
        start: list[int] = []
        end: list[int] = []
        for step in self.processors:
            outer = step.frame()
            start = [*outer.start, *start]
            end += outer.end
        side = start
        for entry in self.single:
            if "Sequence" in entry:
                side = end
            else:
                side += self.special_tokens[entry["SpecialToken"].id].ids
        return Frame(tuple(start), tuple(end))


class Model(msgspec.Struct, frozen=True):
    """A Unigram model lists its tokens with scores. The others map them to ids. A `Raw` that is missing is empty."""

    vocab: dict[str, int] | list[tuple[str, float]]
    type: msgspec.Raw = msgspec.Raw()
    merges: msgspec.Raw = msgspec.Raw()
    dropout: float | None = None
    unk_token: str | None = None
    unk_id: int | None = None


class Outline(msgspec.Struct, frozen=True):
    """A tokenizer.json."""

    model: Model
    added_tokens: list[AddedToken] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None

    def model_vocabulary(self) -> dict[str, int]:
        """A new dict with the id of every token of the model, without the added ones."""
        if isinstance(self.model.vocab, dict):
            return self.model.vocab.copy()
        return {piece: number for number, (piece, _) in enumerate(self.model.vocab)}

    def frame(self) -> Frame:
        """What is put around each text."""
        return self.post_processor.frame() if self.post_processor else Frame()

    def add_prefix_space(self) -> bool | None:
        """Whether the pre-tokenizer begins a text with a space. None if it has no such switch."""
        return self.pre_tokenizer.adds_prefix_space() if self.pre_tokenizer else None

    def splits_like_gpt2(self) -> bool:
        """Whether text goes unchanged to GPT-2's regular expression."""
        return self.normalizer is None and self.pre_tokenizer is not None and self.pre_tokenizer.type == "ByteLevel"
