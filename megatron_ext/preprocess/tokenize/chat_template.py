"""A chat template, and the form of tool calls that it needs.

Templates run in Jinja's sandbox, with the settings and helpers that transformers gives them.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from megatron_ext.preprocess.read.base import BadRecordError, Conversation, Message

_PROBE = {"probe": "7305518296"}


class _GenerationBlocks(Extension):
    """The markers that some templates have for transformers. They change no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class ChatTemplate:
    """A compiled template. What it fails on is a `BadRecordError`.

    Args:
        source: Its text.
        variables: The tokenizer's special tokens by role, such as `bos_token`.
    """

    def __init__(self, source: str, variables: Mapping[str, str]) -> None:
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, loopcontrols]
        )
        jinja.filters["tojson"] = _to_json
        now = datetime.now()  # one moment, so that two renderings of a conversation agree
        try:
            self._template = jinja.from_string(
                source, {**variables, "raise_exception": _refuse, "strftime_now": now.strftime}
            )
        except (jinja2.TemplateSyntaxError, RecursionError) as error:
            raise BadRecordError(str(error)) from None

    def render(self, messages: list[Message], variables: Mapping[str, Any], as_prompt: bool = False) -> str:
        try:
            return self._template.render(variables, messages=messages, add_generation_prompt=as_prompt)
        except Exception as error:
            raise BadRecordError(f"the template fails on it: {str(error).rstrip('.'):.300}") from None

    def with_fitting_arguments(self, conversation: Conversation) -> Conversation:
        """Records have a call's arguments as an object or as JSON text, and most templates show only one of these."""
        calls = [call for message in conversation.messages for call in message.get("tool_calls", ())]
        kinds = {type(function_of(call).get("arguments")) for call in calls}
        if str in kinds and not self._shows_text(conversation):
            return _with_arguments(conversation, _as_object)
        if dict in kinds and not self._shows_objects(conversation) and self._shows_text(conversation):
            return _with_arguments(conversation, lambda given: given if isinstance(given, str) else _to_json(given))
        return conversation

    def shows_tools(self, conversation: Conversation, text: str) -> bool:
        """Whether `text`, which it has made of the conversation, depends on the tools. True if there are none."""
        with suppress(BadRecordError):
            if conversation.variables["tools"]:
                return text != self.render(conversation.messages, conversation.variables | {"tools": None})
        return True

    def _shows_text(self, conversation: Conversation) -> bool:
        return _to_json(_PROBE) in self._probed(conversation, _to_json(_PROBE))

    def _shows_objects(self, conversation: Conversation) -> bool:
        return _PROBE["probe"] in self._probed(conversation, _PROBE)

    def _probed(self, conversation: Conversation, arguments: object) -> str:
        try:
            return self.render(_with_arguments(conversation, lambda _: arguments).messages, conversation.variables)
        except BadRecordError:
            return ""


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """The part of a tool call that has its name and arguments."""
    function = call.get("function")
    return function if isinstance(function, dict) else call


def with_function(call: dict[str, Any], **changes: object) -> dict[str, Any]:
    """A copy of a tool call."""
    changed = function_of(call) | changes
    return changed if function_of(call) is call else call | {"function": changed}


def _with_arguments(conversation: Conversation, change: Callable[[Any], object]) -> Conversation:
    def changed(call: dict[str, Any]) -> dict[str, Any]:
        function = function_of(call)
        return with_function(call, arguments=change(function["arguments"])) if "arguments" in function else call

    messages = [
        message | {"tool_calls": list(map(changed, message["tool_calls"]))} if "tool_calls" in message else message
        for message in conversation.messages
    ]
    return conversation._replace(messages=messages)


def _as_object(arguments: object) -> object:
    if not isinstance(arguments, str):
        return arguments
    try:
        return json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        raise BadRecordError(f"a call's arguments are not JSON, which the template needs: {arguments!r:.60}") from None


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
