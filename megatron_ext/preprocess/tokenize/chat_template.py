"""A chat template: the text that it makes of a conversation, and where the assistant's turns lie in that.

Templates run in Jinja's sandbox, with the settings and helpers that transformers gives them. Few mark the assistant's
turns, so a turn is found by rendering the conversation again with a placeholder for it, and seeing what differs.
"""

import json
import re
from collections.abc import Collection, Mapping
from datetime import datetime
from typing import NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from megatron_ext.errors import ConfigError
from megatron_ext.preprocess.read.base import BadRecordError, Conversation, Message

_PLACEHOLDER = "\U0010fffd\U0010fffc"  # characters for private use
_STAND_IN: Message = {"role": "assistant", "content": _PLACEHOLDER}


class Rendered(NamedTuple):
    """A conversation's text, and the ranges of its characters that get a loss."""

    text: str
    trained: list[tuple[int, int]]


class _GenerationBlocks(Extension):
    """The markers that some templates have for transformers. They change no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    """A compiled template.

    Args:
        source: Its text.
        name: Where it comes from, for messages.
        variables: The tokenizer's special tokens by role, such as `bos_token`.
        special_tokens: The text of all special tokens. The first of them after an answer ends the turn.
    """

    def __init__(self, source: str, name: str, variables: Mapping[str, str], special_tokens: Collection[str]) -> None:
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, loopcontrols]
        )
        jinja.filters["tojson"] = _to_json
        helpers = {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
        self._has_prompt = "add_generation_prompt" in source
        try:
            self._template = jinja.from_string(source, {**variables, **helpers})
            _, closing = self._around([{"role": "user", "content": "?"}, _STAND_IN], None)
        except (jinja2.TemplateSyntaxError, BadRecordError, RecursionError) as error:
            raise ConfigError(f"the chat template of {name} cannot be used: {error}.") from None
        longest_first = sorted(special_tokens, key=len, reverse=True)
        end_token = re.search("|".join(map(re.escape, longest_first)), closing) if special_tokens else None
        self._closing = closing[: end_token.end()] if end_token else closing.rstrip() or closing

    def render(self, conversation: Conversation) -> Rendered:
        """Or a `BadRecordError`."""
        text = self._render(conversation.messages, conversation.tools)
        return Rendered(text, [self._find_turn(text, conversation, place) for place in conversation.trained])

    def _find_turn(self, text: str, conversation: Conversation, place: int) -> tuple[int, int]:
        """From the end of what the model is prompted with, to the end of the turn's end token."""
        messages, _, tools = conversation
        before, after = self._around([*messages[:place], _STAND_IN, *messages[place + 1 :]], tools)
        start = _common_start(before, text)
        stop = len(text) - _common_start(after[::-1], text[start:][::-1])
        stop += _common_start(self._closing, text[stop : stop + len(self._closing)])
        if self._has_prompt and place:  # a template may put more before the answer, such as empty reasoning
            prompt = self._render(messages[:place], tools, add_generation_prompt=True)
            if text.startswith(prompt) and len(prompt) < start:
                start = len(prompt)
        return start, stop

    def _around(self, messages: list[Message], tools: object) -> tuple[str, str]:
        parts = self._render(messages, tools).split(_PLACEHOLDER)
        if len(parts) != 2:
            raise BadRecordError(f"the template shows an answer of the assistant {len(parts) - 1} times, and not once")
        return parts[0], parts[1]

    def _render(self, messages: list[Message], tools: object, add_generation_prompt: bool = False) -> str:
        try:
            return self._template.render(
                messages=messages, tools=tools, documents=None, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:
            raise BadRecordError(f"the template fails on it: {str(error).rstrip('.'):.300}") from None


def _common_start(first: str, second: str) -> int:
    """The number of characters with which both begin."""
    if second.startswith(first):
        return len(first)
    return next(
        (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other), len(second)
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter would escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
