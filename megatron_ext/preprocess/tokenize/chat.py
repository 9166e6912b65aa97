"""From conversations to tokens with a loss mask."""

import json
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from megatron_ext.errors import ConfigError
from megatron_ext.files import digest_of, read_text
from megatron_ext.preprocess.read.base import Conversation
from megatron_ext.preprocess.tokenize import files
from megatron_ext.preprocess.tokenize.base import Tokenizer
from megatron_ext.preprocess.tokenize.documents import DocumentEncoder, TokenizedDocuments
from megatron_ext.preprocess.tokenize.settings import FolderSettings, read_settings

if TYPE_CHECKING:
    from megatron_ext.preprocess.tokenize.chat_template import ChatTemplate, Rendered


class ChatEncoder(DocumentEncoder):
    """Tokenizes each conversation as one text, with no tokens around it but the template's.

    Args:
        tokenizer: A loaded tokenizer that adds no special tokens by itself.
        append_eod: Whether to end each conversation with the end token, which gets no loss.
        eod_token: The end token, in place of the tokenizer's own.
        template_file: A Jinja file, or a JSON one with a "chat_template". By default, the tokenizer's own is taken.

    Attributes:
        template_digest: Of all that decides the text.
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
        self._variables = {role: token.content for role, token in settings.tokens_by_role().items()}
        self._name = template_file or tokenizer.spec.name
        self._sources = _templates_in(Path(template_file)) if template_file else _templates_of(folder)
        if "default" not in self._sources:
            raise ConfigError(f"{self._name} has no chat template. Give a file with one, with --chat-template.")
        self.template_digest = digest_of([self._sources, self._variables])
        self._templates  # noqa: B018 (a faulty one is refused now)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in super().__getstate__().items() if name != "_templates"}

    @cached_property
    def _templates(self) -> dict[str, "ChatTemplate"]:
        from megatron_ext.preprocess.tokenize.chat_template import ChatTemplate  # other jobs are spared Jinja

        return {
            name: ChatTemplate(text, self._name, self._variables, self._special) for name, text in self._sources.items()
        }

    @cached_property
    def _special(self) -> list[str]:
        return [text for text in map(self.tokenizer.token_text, self.tokenizer.special_ids) if text]

    def render(self, conversation: Conversation) -> "Rendered":
        """Or a `BadRecordError`."""
        name = "tool_use" if conversation.tools and "tool_use" in self._templates else "default"
        return self._templates[name].render(conversation)

    def count_spelled_in(self, conversation: Conversation) -> int:
        """How many special tokens its messages spell."""
        contents = "\0".join(message["content"] for message in conversation.messages)
        return sum(map(contents.count, self._special))

    def encode_chats(self, chats: list["Rendered"], *, cross_check: bool) -> TokenizedDocuments:
        """As `encode`, with a loss mask."""
        documents = self.encode([[chat.text] for chat in chats], cross_check=cross_check)
        mask = np.zeros(len(documents.tokens), np.uint8)
        start = 0
        for chat, length in zip(chats, documents.sequence_lengths.tolist(), strict=True):
            tokens = documents.tokens[start : start + length]
            for first, last in chat.trained:
                before, _ = self._tokens_before(chat.text, first, tokens)
                stop, is_within_token = self._tokens_before(chat.text, last, tokens)
                mask[start + before : start + min(stop + is_within_token, length)] = 1
            start += length
        return documents._replace(loss_mask=mask)

    def _tokens_before(self, text: str, character: int, tokens: NDArray[np.integer]) -> tuple[int, bool]:
        """How many of the text's tokens end before a character, and whether the next begins before it too.

        Not every library gives offsets, so this encodes the text's start, and sees how far the tokens agree.
        """
        start = self.tokenizer.encode([text[:character]]).ids if character else tokens[:0]
        shared = min(len(start), len(tokens))
        differences = np.flatnonzero(start[:shared] != tokens[:shared])
        agreeing = int(differences[0]) if len(differences) else shared
        return agreeing, agreeing < len(start)

    def spelled_warning(self, prefix: str, count: int) -> str:
        return f"messages spell special tokens, and {prefix} holds them as those tokens: {count:,} in all."


def _templates_of(folder: Path | None) -> dict[str, str]:
    for name in (files.CHAT_TEMPLATE, "tokenizer_config.json"):
        if folder and (folder / name).is_file():
            return _templates_in(folder / name)
    return {}


def _templates_in(path: Path) -> dict[str, str]:
    """By name. A tokenizer's settings may list one for tools beside the default."""
    text = read_text(path)
    if path.suffix.lower() != ".json":
        return {"default": text}
    try:
        found = json.loads(text).get("chat_template") or []
        if isinstance(found, str):
            return {"default": found}
        return {each["name"]: each["template"] for each in found if each["name"] in ("default", "tool_use")}
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise ConfigError(f'{path} has no "chat_template" as transformers writes it: {error!r}.') from None
