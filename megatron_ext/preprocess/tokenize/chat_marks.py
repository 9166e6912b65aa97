"""Where a conversation's own texts lie in what a template makes of it, and which of them it leaves out.

The conversation is rendered once more with a mark at both ends of each text. Roles, calls and ids stay as they are, so
the template takes the same course. Marks are digits, which no filter changes.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

from megatron_ext.preprocess.read.base import REASONING_KEYS, BadRecordError, Message
from megatron_ext.preprocess.tokenize.chat_template import ChatTemplate, function_of, with_function

_PREFIX = "918273640550463728"
_MARK = re.compile(_PREFIX + r"(\d{7})([01])")
_TAGS = re.compile(r"(?:\s|<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\])*")
_TAGS_BACKWARDS = re.compile(r"(?:\s|>[^<>\s]{1,40}<|\][A-Z_]{1,40}/?\[)*")


class Part(NamedTuple):
    """One text of a message. A call's is its name, and `call` its place in the message."""

    message: int
    kind: Literal["reasoning", "content", "tool call"]
    call: int = 0


class Edge(NamedTuple):
    """The start or the end of a part."""

    part: Part
    is_end: bool


class Rendering:
    """The text that a template makes of some messages.

    Attributes:
        text: That text.
        parts: Those of the messages. An empty text is none, unless it is a user's or a tool's.
        places: For each edge that the text shows, where it does. That list is empty if the place is unknown.
    """

    def __init__(
        self, template: ChatTemplate, messages: list[Message], variables: Mapping[str, Any], as_prompt: bool = False
    ) -> None:
        self._template = template
        self._messages = messages
        self._variables = variables
        self._as_prompt = as_prompt
        self.text = template.render(messages, variables, as_prompt)
        self.parts = list(_parts_of(messages))
        self._places: dict[Edge, list[int]] | None = None

    @property
    def places(self) -> dict[Edge, list[int]]:
        if self._places is None:
            text, self._places = self._marked(range(len(self.parts)))
            if text != self.text:
                self._places = {edge: at for number in range(len(self.parts)) for edge, at in self._one_by_one(number)}
        return self._places

    def shared_end(self, start: "Rendering") -> int:
        """How far this text continues as `start` does, which is that of the conversation's first messages.

        The two may differ earlier, as in the reasoning that they keep. So they are compared from the last text on.
        """
        if self.text.startswith(start.text):
            return len(start.text)
        in_both = [
            pair for edge, at in start.places.items() for pair in zip(at, self.places.get(edge, ()), strict=False)
        ]
        theirs, ours = max(in_both, default=(0, 0))
        rest = start.text[theirs:]
        shared = os.path.commonprefix([rest, self.text[ours : ours + len(rest)]])  # noqa: RUF071 (no paths)
        if shared != rest:
            shared = re.sub(r"<[^<>]*\Z", "", shared)  # two tags that merely begin alike
        return ours + len(shared)

    def _one_by_one(self, number: int) -> Iterator[tuple[Edge, list[int]]]:
        """The template reacts to some text. A mark's place still holds if all on one side of it is the same."""
        text, places = self._marked(range(number, number + 1))
        if text is None:
            yield from ((Edge(self.parts[number], is_end), []) for is_end in (False, True))
            return
        for edge, found in places.items():
            from_start = [at for at in found if self.text.startswith(text[:at])]
            yield edge, from_start or [len(self.text) - len(text) + at for at in found if self.text.endswith(text[at:])]

    def _marked(self, numbers: range) -> tuple[str | None, dict[Edge, list[int]]]:
        """With marks on these parts: the text without them, and where they stood. No text if the template fails."""
        messages = [dict(message) for message in self._messages]
        for number in numbers:
            _mark(messages[self.parts[number].message], self.parts[number], number)
        try:
            text = self._template.render(messages, self._variables, self._as_prompt)
        except BadRecordError:
            return None, {}
        places = defaultdict(list)
        for count, match in enumerate(_MARK.finditer(text)):
            if int(match[1]) not in numbers:
                raise BadRecordError(f"it holds the digits {_PREFIX}, with which turns are marked")
            places[Edge(self.parts[int(match[1])], match[2] == "1")].append(match.start() - count * len(match[0]))
        return _MARK.sub("", text), dict(places)


def _parts_of(messages: list[Message]) -> Iterator[Part]:
    for place, message in enumerate(messages):
        if message.get(REASONING_KEYS[0], "").strip():
            yield Part(place, "reasoning")
        if message["content"].strip() or message["role"] not in ("assistant", "system", "developer"):
            yield Part(place, "content")
        for number, call in enumerate(message.get("tool_calls", ())):
            if not isinstance(function_of(call).get("name"), str):
                raise BadRecordError(f"a tool call in message {place + 1} has no name")
            yield Part(place, "tool call", number)


def _mark(message: Message, part: Part, number: int) -> None:
    if part.kind == "content":
        message["content"] = _with_marks(message["content"], number)
    elif part.kind == "reasoning":
        message |= dict.fromkeys(REASONING_KEYS, _with_marks(message[REASONING_KEYS[0]], number))
    else:
        calls = message["tool_calls"] = list(message["tool_calls"])
        name = function_of(calls[part.call])["name"]
        calls[part.call] = with_function(calls[part.call], name=_with_marks(name, number))


def _with_marks(text: str, number: int) -> str:
    """Inside the spaces and tags at its ends, which templates trim, look for and write anew."""
    start = _length_of(_TAGS, text)
    stop = len(text) - _length_of(_TAGS_BACKWARDS, text[::-1])
    if start >= stop:
        stop = len(text.rstrip())
        start = stop - len(text.strip())
    return f"{text[:start]}{_PREFIX}{number:07}0{text[start:stop]}{_PREFIX}{number:07}1{text[stop:]}"


def _length_of(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.match(text)
    return match.end() if match else 0
