"""The fields of a tokenizer.json that we look at ourselves. The libraries read the whole file."""

import msgspec


class AddedToken(msgspec.Struct, frozen=True):
    """A token that is found in the text before anything is split. The switches change where it matches."""

    id: int
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False
    special: bool = False


class Step(msgspec.Struct, frozen=True):
    """A normalizer, a pre-tokenizer or a post-processor."""

    type: str = ""
    pretokenizers: list["Step"] = []
    individual_digits: bool | None = None
    add_prefix_space: bool | None = None


class Model(msgspec.Struct, frozen=True):
    """A Unigram model lists its tokens with scores. The others map them to ids."""

    vocab: dict[str, int] | list[tuple[str, float]]
    dropout: float | None = None


class Outline(msgspec.Struct, frozen=True):
    """A tokenizer.json."""

    model: Model
    added_tokens: list[AddedToken] = []
    normalizer: Step | None = None
    pre_tokenizer: Step | None = None
    post_processor: Step | None = None

    def vocabulary(self) -> dict[str, int]:
        """The id of every token, added ones included."""
        added = {token.content: token.id for token in self.added_tokens}
        if isinstance(self.model.vocab, dict):
            return self.model.vocab | added
        return {piece: number for number, (piece, _) in enumerate(self.model.vocab)} | added

    def splits_like_gpt2(self) -> bool:
        """Whether text goes unchanged to GPT-2's regular expression."""
        return self.normalizer is None and self.pre_tokenizer is not None and self.pre_tokenizer.type == "ByteLevel"
