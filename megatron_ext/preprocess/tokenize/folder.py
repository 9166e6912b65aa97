"""A tokenizer.json with its folder's settings applied: the added tokens, the frame, and the EOS token."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import msgspec

from megatron_ext.preprocess.tokenize.outline import AddedToken, Frame, Outline
from megatron_ext.preprocess.tokenize.settings import FolderSettings, special

_CUSTOMARY_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_TAKE_PREFIX_SPACE = ("GPT2", "GPTNeoX", "Llama", "Qwen2", "Roberta")


@dataclass(frozen=True)
class Reading:
    """What a tokenizer.json comes to under some settings.

    Attributes:
        vocabulary: The id of every token, added ones included.
        added_tokens: With the ids that `tokenizers` gives them, whatever the files want.
        frame: What is put around each text.
        add_prefix_space: Whether the pre-tokenizer begins a text with a space. None if it has no such switch.
    """

    vocabulary: dict[str, int]
    added_tokens: list[AddedToken]
    frame: Frame
    add_prefix_space: bool | None

    def gives_same_ids(self, other: "Reading", outline: Outline) -> bool:
        """Whether two readings of `outline` encode every text alike."""

        def matching(reading: Reading) -> set[AddedToken]:
            return {
                msgspec.structs.replace(token, special=False, normalized=token.normalized and bool(outline.normalizer))
                for token in reading.added_tokens
            }

        same_steps = self.frame == other.frame and self.add_prefix_space == other.add_prefix_space
        return same_steps and matching(self) == matching(other)


def as_written(outline: Outline) -> Reading:
    """What the file states, which need not be what it comes to."""
    vocabulary = outline.model_vocabulary()
    vocabulary |= {token.content: token.id for token in outline.added_tokens}
    return Reading(vocabulary, outline.added_tokens, outline.frame(), outline.add_prefix_space())


def for_outline(settings: FolderSettings, outline: Outline) -> FolderSettings:
    """Many byte-level tokenizers name Llama's class by mistake, and transformers then takes the plain one."""
    if settings.family == "Llama" and outline.pre_tokenizer and outline.pre_tokenizer.has("ByteLevel"):
        return replace(settings, family="")
    return settings


def read(outline: Outline, settings: FolderSettings, *, converted: bool) -> Reading:
    """Apply the settings.

    Args:
        outline: The tokenizer.json.
        settings: Those of its folder.
        converted: We made the tokenizer.json from other files, so it has no frame of its own.
    """
    vocabulary = outline.model_vocabulary()
    next_id = len(outline.model.vocab)
    added: dict[str, AddedToken] = {}
    for token in _tokens_to_add(outline, settings):
        if token.content not in vocabulary:
            vocabulary[token.content] = next_id
            next_id += 1
        is_special = token.special or added.get(token.content, token).special
        added[token.content] = msgspec.structs.replace(token, id=vocabulary[token.content], special=is_special)

    add_prefix_space = outline.add_prefix_space()
    if None not in (add_prefix_space, settings.add_prefix_space) and settings.family in _TAKE_PREFIX_SPACE:
        add_prefix_space = settings.add_prefix_space
    frame = _frame(settings, vocabulary, None if converted else outline.frame())
    return Reading(vocabulary, list(added.values()), frame, add_prefix_space)


def _tokens_to_add(outline: Outline, settings: FolderSettings) -> Iterable[AddedToken]:
    """In the order in which they get their ids. If one comes twice, the later switches hold, but it stays special."""
    numbered = dict(settings.numbered)
    if not settings.lists_all_added:
        numbered |= {token.id: token for token in outline.added_tokens}
    tokens = [] if settings.is_known_family else list(outline.added_tokens)
    tokens += [numbered[number] for number in sorted(numbered)]

    named = settings.tokens_by_role().values()
    extra = settings.extra
    if extra is None:
        extra = settings.fallback_extra
        if settings.family == "T5":
            extra = [*extra, *(special(f"<extra_id_{number}>") for number in range(settings.extra_ids))]
    listed = {token.content for token in tokens}
    tokens += [token for token in [*named, *extra] if token.content not in listed]
    if settings.family == "Qwen2":  # it adds them once more, without their switches
        tokens += [special(token.content) for token in [*named, *extra]]
    with_role = {token.content for token in named}
    for token in tokens:
        if token.content:
            yield msgspec.structs.replace(token, special=token.special or token.content in with_role)


def _frame(settings: FolderSettings, vocabulary: dict[str, int], written: Frame | None) -> Frame:
    """Some classes have a frame of their own. For the others, a tokenizer.json's wins over the settings."""
    roles = settings.tokens_by_role()

    def ids(role: str, wanted: bool | None = True) -> tuple[int, ...]:
        return (vocabulary[roles[role].content],) if wanted and role in roles else ()

    if settings.family == "Roberta":
        return Frame(ids("cls_token"), ids("sep_token"))
    if settings.family == "T5":
        return Frame((), ids("eos_token"))
    if written is not None:
        return Frame() if settings.family == "GPTNeoX" else written
    return Frame(ids("bos_token", settings.add_bos_token), ids("eos_token", settings.add_eos_token))


def end_token(reading: Reading, settings: FolderSettings) -> int | None:
    """That of transformers. Where it has none: what any file names, or else the only token with a customary name."""
    token = settings.tokens_by_role().get("eos_token")
    if token and token.content in reading.vocabulary:
        return reading.vocabulary[token.content]
    if settings.end_claims:
        _, claim = settings.end_claims[0]
        if isinstance(claim, str):
            return reading.vocabulary.get(claim)
        return claim[0] if len(claim) == 1 else None
    customary = [token.id for token in reading.added_tokens if token.content in _CUSTOMARY_END_TOKENS]
    return customary[0] if len(customary) == 1 else None


def rewrite(tokenizer_json: bytes, outline: Outline, reading: Reading) -> bytes:
    """The tokenizer.json that states `reading` outright, so that every engine takes it alike."""
    fields: dict[str, object] = {**msgspec.json.decode(tokenizer_json, type=dict[str, msgspec.Raw])}
    fields["added_tokens"] = sorted(reading.added_tokens, key=lambda token: token.id)
    if reading.add_prefix_space != outline.add_prefix_space():
        fields["pre_tokenizer"] = _with_prefix_space(fields["pre_tokenizer"], bool(reading.add_prefix_space))
    if reading.frame != outline.frame():
        fields["post_processor"] = _template(reading)
    return msgspec.json.encode(fields)


def _with_prefix_space(pre_tokenizer: object, wanted: bool) -> object:
    """A copy with the switch that `Step.adds_prefix_space` reads."""
    copy = msgspec.json.decode(msgspec.json.encode(pre_tokenizer))
    step = copy
    while step.get("pretokenizers"):
        step = step["pretokenizers"][-1]
    if "prepend_scheme" in step:
        step["prepend_scheme"] = "first" if wanted else "never"
    if "add_prefix_space" in step:
        step["add_prefix_space"] = wanted
    return copy


def _template(reading: Reading) -> dict[str, object]:
    texts = {token.id: token.content for token in reading.added_tokens}
    start, end = ([{"SpecialToken": {"id": texts[token], "type_id": 0}} for token in side] for side in reading.frame)
    single = [*start, {"Sequence": {"id": "A", "type_id": 0}}, *end]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {
            texts[token]: {"id": texts[token], "ids": [token], "tokens": [texts[token]]} for token in reading.frame.ids
        },
    }
