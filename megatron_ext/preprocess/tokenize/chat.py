"""From conversations to tokens with a loss mask."""

import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from megatron_ext.corpus.sidecar import ChatFormat
from megatron_ext.errors import ConfigError
from megatron_ext.files import digest_of
from megatron_ext.preprocess.read.base import BadRecordError, Conversation, ReadOptions
from megatron_ext.preprocess.read.records import check_texts
from megatron_ext.preprocess.tokenize import files
from megatron_ext.preprocess.tokenize.base import Encoded, Tokenizer, any_of
from megatron_ext.preprocess.tokenize.documents import DocumentEncoder, TokenizedDocuments
from megatron_ext.preprocess.tokenize.engines import ReferenceEngine
from megatron_ext.preprocess.tokenize.settings import FolderSettings, read_settings

if TYPE_CHECKING:
    from megatron_ext.preprocess.tokenize.chat_turns import Rendered, TurnFinder

Ids = NDArray[np.integer]

# While the template runs, a special token that a message spells is these digits and its id.
_SPELLED = "564738291001928374"
_SPELLED_TOKEN = re.compile(_SPELLED + r"(\d{8})")
_ROLE_TOKEN = re.compile(r"\W*(system|developer|user|assistant|tool)\W*", re.IGNORECASE)


class EncodedChat(NamedTuple):
    """One conversation.

    Attributes:
        tokens: Its ids.
        loss_mask: 1 for each token that the assistant would generate.
        stop_tokens: Those that end its trained turns.
        shows_tools: False if it has tools, and the template leaves them out.
        text: What the tokenizer was given, unless a special token in it had to stay text.
    """

    tokens: Ids
    loss_mask: NDArray[np.uint8]
    stop_tokens: set[int]
    shows_tools: bool
    text: str | None


class ChatEncoder(DocumentEncoder):
    """Tokenizes each conversation as one text, with no tokens around it but the template's.

    Args:
        tokenizer: A loaded tokenizer that adds no special tokens by itself.
        append_eod: Whether to end each conversation with the EOS token.
        eod_token: The EOS token, in place of the tokenizer's own.
        template_file: A Jinja file, or a JSON one with a "chat_template". By default, the tokenizer's own is taken.

    Attributes:
        chat_format: All that decides the text.
        template_digest: Of that.
    """

    def __init__(
        self, tokenizer: Tokenizer, append_eod: bool, eod_token: int | None, template_file: str | None
    ) -> None:
        super().__init__(tokenizer, append_eod, eod_token)
        if tokenizer.spec.split_special_tokens:
            raise ConfigError("a chat template spells special tokens, so leave out --split-special-tokens.")
        main_file = tokenizer.spec.file
        folder = main_file.parent if main_file and main_file.name in files.MAIN_FILES else None
        settings = read_settings(folder) if folder else FolderSettings()
        variables = {role: token.content for role, token in settings.tokens_by_role().items()}
        self._name = template_file or tokenizer.spec.name
        sources = files.chat_templates_in(Path(template_file)) if template_file else files.chat_templates_of(folder)
        if "default" not in sources:
            raise ConfigError(f"{self._name} has no chat template. Give a file with one, with --chat-template.")
        self.chat_format = ChatFormat(templates=sources, variables=variables)
        self.template_digest = digest_of([sources, variables])
        self._finder("default")  # a faulty one is refused now

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in super().__getstate__().items() if name not in ("_finders", "_aliased")}

    def encode_chat(self, conversation: Conversation, options: ReadOptions) -> EncodedChat:
        """Or a `BadRecordError`."""
        has_own_template = conversation.variables["tools"] and "tool_use" in self.chat_format["templates"]
        finder = self._finder("tool_use" if has_own_template else "default")
        conversation = self._escaped(finder.template.with_fitting_arguments(conversation))
        chat = finder.render(conversation)
        check_texts([[chat.text]], options)
        is_plain = _SPELLED not in chat.text
        tokens, mask = _masked(chat, self._encode_plain if is_plain else self._encode_escaped)
        ends = {turn.end_token for turn in chat.turns} - finder.within_answers
        stop_tokens = {self._added[text] for text in ends if text}
        last = chat.turns[-1]
        must_stop = last.end_token is None and conversation.trained[-1] == len(conversation.messages) - 1
        if self.eod_token is not None and (must_stop or self.append_eod):
            tokens, mask = np.append(tokens, self.eod_token), np.append(mask, np.uint8(must_stop))
            if must_stop:  # the template has no token for that
                mask[np.flatnonzero(mask[:-1])[-1] :] = 1
                stop_tokens.add(self.eod_token)
        text = chat.text if is_plain else None
        return EncodedChat(tokens.astype(self.dtype), mask, stop_tokens, chat.shows_tools, text)

    def joined(self, chats: list[EncodedChat], *, cross_check: bool) -> TokenizedDocuments:
        """As the result of `encode`, with a loss mask."""
        if cross_check:
            self._encode_texts([chat.text for chat in chats[:: len(chats) // 8 + 1] if chat.text], cross_check)
        return TokenizedDocuments(
            np.concatenate([np.empty(0, self.dtype), *(chat.tokens for chat in chats)]),
            np.array([len(chat.tokens) for chat in chats], "<i4"),
            np.ones(len(chats), "<i4"),
            np.concatenate([np.empty(0, np.uint8), *(chat.loss_mask for chat in chats)]),
        )

    def _finder(self, name: str) -> "TurnFinder":
        from megatron_ext.preprocess.tokenize.chat_template import ChatTemplate  # other jobs are spared Jinja
        from megatron_ext.preprocess.tokenize.chat_turns import TurnFinder

        if name not in self._finders:
            variables = self.chat_format["variables"]
            ends = [
                text for text, id_ in self._added.items() if id_ == self.eod_token or text == variables.get("eos_token")
            ]
            try:
                template = ChatTemplate(self.chat_format["templates"][name], variables)
                self._finders[name] = TurnFinder(template, self._added, ends)
            except BadRecordError as error:
                raise ConfigError(f"the chat template of {self._name} cannot be used: {error}.") from None
        return self._finders[name]

    @cached_property
    def _finders(self) -> dict[str, "TurnFinder"]:
        return {}

    @cached_property
    def _added(self) -> dict[str, int]:
        return {token.content: token.id for token in self.tokenizer.added_tokens if token.content.strip()}

    def _encode_plain(self, texts: list[str]) -> Encoded:
        return self._encode_texts(texts, cross_check=False)

    # Special tokens that messages spell.

    @cached_property
    def _special(self) -> dict[int, str]:
        return {id_: text for text, id_ in self._added.items() if id_ in self.tokenizer.special_ids}

    @cached_property
    def _to_escape(self) -> dict[bool, re.Pattern[str]]:
        """By whether the assistant speaks. It may use tokens that make no turn, and the tags of reasoning."""
        templates = "".join(self.chat_format["templates"].values())
        of_turns = [
            text
            for id_, text in self._special.items()
            if text in templates or text in self.chat_format["variables"].values() or _ROLE_TOKEN.fullmatch(text)
            if "think" not in text.casefold() or id_ == self.eod_token
        ]
        return {False: any_of(self._special.values()), True: any_of(of_turns)}

    def _escaped(self, conversation: Conversation) -> Conversation:
        def escape(value: Any, pattern: re.Pattern[str]) -> Any:
            if isinstance(value, dict):
                return {escape(key, pattern): escape(each, pattern) for key, each in value.items()}
            if isinstance(value, list):
                return [escape(each, pattern) for each in value]
            if not isinstance(value, str):
                return value
            if _SPELLED in value:
                raise BadRecordError(f"it holds the digits {_SPELLED}, with which special tokens are marked")
            return pattern.sub(lambda match: f"{_SPELLED}{self._added[match[0]]:08}", value)

        messages = [escape(each, self._to_escape[each["role"] == "assistant"]) for each in conversation.messages]
        lists = {name: escape(conversation.variables[name], self._to_escape[False]) for name in ("tools", "documents")}
        return Conversation(messages, conversation.trained, conversation.variables | lists)

    @cached_property
    def _aliased(self) -> tuple[ReferenceEngine, dict[int, int]]:
        """An engine that takes special tokens for text, and knows them by aliases. With the id that each stands for."""
        fields = msgspec.json.decode(self.tokenizer.as_json())
        aliases = [
            msgspec.structs.replace(
                token, id=self.tokenizer.vocab_size + number, content=_alias(token.id), special=False
            )
            for number, token in enumerate(each for each in self.tokenizer.added_tokens if each.id in self._special)
        ]
        fields["added_tokens"] += aliases
        fields["model"].setdefault("type", "BPE")
        engine = ReferenceEngine(msgspec.json.encode(fields), special_tokens=False, split_special_tokens=True)
        return engine, {int(engine.encode([_alias(id_)]).ids.max()): id_ for id_ in self._special}

    def _encode_escaped(self, texts: list[str]) -> Encoded:
        engine, by_alias = self._aliased
        texts = [self._to_escape[False].sub(lambda match: _alias(self._added[match[0]]), text) for text in texts]
        encoded = engine.encode([_SPELLED_TOKEN.sub(lambda match: self._special[int(match[1])], x) for x in texts])
        if spelled := self._special.keys() & set(encoded.ids.tolist()):
            raise BadRecordError(f"it spells {self._special[min(spelled)]}, which this vocabulary cannot keep as text")
        return encoded._replace(ids=np.array([by_alias.get(id_, id_) for id_ in encoded.ids.tolist()], np.int64))


def _alias(token: int) -> str:
    return f"<{_SPELLED[::-1]}{token}>"


def _masked(chat: "Rendered", encode: Callable[[list[str]], Encoded]) -> tuple[Ids, NDArray[np.uint8]]:
    """A token gets a loss if any of its characters lies in a turn."""
    tokens = encode([chat.text]).ids

    def tokens_before(character: int) -> tuple[int, bool]:
        """How many end before it, and whether the next begins before it too. Not every library gives offsets."""
        if character in (0, len(chat.text)):
            return len(tokens) if character else 0, False
        start = encode([chat.text[:character]]).ids
        shared = min(len(start), len(tokens))
        differences = np.flatnonzero(start[:shared] != tokens[:shared])
        agreeing = int(differences[0]) if len(differences) else shared
        return agreeing, agreeing < len(start)

    mask = np.zeros(len(tokens), np.uint8)
    for turn in chat.turns:
        mask[tokens_before(turn.start)[0] : sum(tokens_before(turn.stop))] = 1
    return tokens, mask
