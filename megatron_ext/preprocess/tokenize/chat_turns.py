"""What the assistant would have to generate: from the end of its prompt, through the token at which it must stop."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from megatron_ext.preprocess.read.base import REASONING_KEYS, BadRecordError, Conversation, Message
from megatron_ext.preprocess.tokenize.base import any_of
from megatron_ext.preprocess.tokenize.chat_marks import Edge, Part, Rendering
from megatron_ext.preprocess.tokenize.chat_template import ChatTemplate, function_of

_NO_VARIABLES = {"tools": None, "documents": None}
_QUESTION: Message = {"role": "user", "content": "?"}
_ANSWER: Message = {"role": "assistant", "content": "!"}


class Turn(NamedTuple):
    """A range of characters, and the added token with which it ends, if one does."""

    start: int
    stop: int
    end_token: str | None


class Rendered(NamedTuple):
    """A conversation's text, its turns that get a loss, and whether the template has shown its tools, if any."""

    text: str
    turns: list[Turn]
    shows_tools: bool


class TurnFinder:
    """Finds the turns under one template. All that it refuses is a `BadRecordError`.

    Args:
        template: It is tried on a plain conversation, to see how it ends a turn.
        tokens: The tokenizer's added tokens.
        eos_tokens: Those of them that surely end a turn.

    Attributes:
        within_answers: The tokens that the template puts between reasoning and answer. They cannot stop generation.
    """

    def __init__(self, template: ChatTemplate, tokens: Collection[str], eos_tokens: Collection[str]) -> None:
        self.template = template
        self._token = any_of(tokens)
        self._ends = set(eos_tokens)
        self._is_ended_by_next = False  # as in GLM, where the token that opens the next turn ends an answer
        plain = Conversation([_QUESTION, _ANSWER], [1], _NO_VARIABLES)
        alone = self._rendering(plain)
        if not (shown := alone.places.get(Edge(Part(1, "content"), True), [])) or len(shown) > 1:
            raise BadRecordError(f"the template shows an answer of the assistant {len(shown)} times, and not once")
        after_question = alone.places.get(Edge(Part(0, "content"), True), [0])[0]
        of_question = self._token.findall(alone.text, after_question, shown[0])[:1]
        closing = self._token.findall(alone.text, shown[0])
        self._is_ended_by_next = not closing
        self._ends.update(token for token in of_question if token in closing[:-1])  # what follows it is a prompt
        followed = plain._replace(messages=[*plain.messages, _QUESTION])
        if closing and (token := self._turn(self._rendering(followed), followed, 1).end_token):
            self._ends.add(token)
        self.within_answers: set[str] = set()
        with suppress(BadRecordError):
            thoughtful = self._rendering(
                plain._replace(messages=[_QUESTION, _ANSWER | dict.fromkeys(REASONING_KEYS, "~")])
            )
            if own := _places_in(thoughtful, 1):
                self.within_answers.update(self._token.findall(thoughtful.text, min(own), max(own)))

    def render(self, conversation: Conversation) -> Rendered:
        """A last turn that only the next one's opening would end gets that token too."""
        whole = self._rendering(conversation)
        self._check_nothing_is_lost(whole, conversation)
        turns = [self._turn(whole, conversation, place) for place in conversation.trained]
        _check_only_answers(whole, conversation, turns)
        text = whole.text
        if self._is_ended_by_next and conversation.trained[-1] == len(conversation.messages) - 1:
            with suppress(BadRecordError):
                ending, token = self._ending_before_next(conversation)
                if token:
                    text = text[: turns[-1].stop].rstrip() + ending
                    turns[-1] = Turn(turns[-1].start, len(text), token)
        return Rendered(text, turns, self.template.shows_tools(conversation, whole.text))

    def _rendering(self, conversation: Conversation, count: int | None = None, as_prompt: bool = False) -> Rendering:
        return Rendering(self.template, conversation.messages[:count], conversation.variables, as_prompt)

    def _turn(self, whole: Rendering, conversation: Conversation, place: int) -> Turn:
        own = _places_in(whole, place)
        try:
            start = min([whole.shared_end(self._rendering(conversation, place, as_prompt=True)), *own])
        except BadRecordError:  # some templates refuse a prompt without a question
            if not own:
                raise
            start = min(own)
        said = max([start, *own])
        later = (at for edge, found in whole.places.items() if edge.part.message > place for at in found if at >= said)
        limit = closed = min(later, default=len(whole.text))
        if place < len(conversation.messages) - 1:
            with suppress(BadRecordError):
                closed = min(limit, max(said, whole.shared_end(self._rendering(conversation, place + 1))))
        return Turn(start, *self._end(whole.text, said, closed, limit))

    def _end(self, text: str, said: int, closed: int, limit: int) -> tuple[int, str | None]:
        """The turn's last text ends at `said`, its closing at `closed`, and the next message's begins at `limit`."""
        tokens = list(self._token.finditer(text, said, limit))
        closing = [] if self._is_ended_by_next else [each for each in tokens if each.end() <= closed]
        candidates = [each for each in closing if each[0] in self._ends] or closing[-1:]
        if match := next(iter(candidates or [each for each in tokens if each.end() > closed]), None):
            return match.end(), match[0]
        rest = text[said:closed]
        return said + len(rest.rstrip() or rest), None

    def _ending_before_next(self, conversation: Conversation) -> tuple[str, str | None]:
        """What the last turn would gain from a further message, and the token in that."""
        *_, last = messages = conversation.messages
        following = _QUESTION
        if call := last.get("tool_calls", [None])[0]:
            following = {
                "role": "tool",
                "content": "?",
                "name": function_of(call)["name"],
                "tool_call_id": call.get("id"),
            }
        longer = conversation._replace(messages=[*messages, following])
        whole = self._rendering(longer)
        turn = self._turn(whole, longer, len(messages) - 1)
        body = whole.text[turn.start : turn.stop].removesuffix(turn.end_token or "")
        return body[len(body.rstrip()) :] + (turn.end_token or ""), turn.end_token

    def _check_nothing_is_lost(self, whole: Rendering, conversation: Conversation) -> None:
        """A template may drop the reasoning of earlier turns, as it will when the model is used."""
        messages = conversation.messages
        last_answer = max(place for place, message in enumerate(messages) if message["role"] == "assistant")
        for part in whole.parts:
            message = messages[part.message]
            start, end = Edge(part, False), Edge(part, True)
            if start in whole.places and end in whole.places:
                continue
            if part.kind == "content" and not message["content"].strip():
                continue
            is_history = message["role"] == "assistant" and (
                part.message < last_answer or part.message not in conversation.trained
            )
            if is_history and (part.kind == "reasoning" or end in whole.places):
                continue
            if is_history and part.kind == "content" and end in self._rendering(conversation, part.message + 1).places:
                continue  # gpt-oss takes the text beside a call for reasoning
            lost = "reasoning" if end in whole.places and message["role"] == "assistant" else part.kind
            named = f" {function_of(message['tool_calls'][part.call])['name']!r:.60}" if lost == "tool call" else ""
            raise BadRecordError(
                f"the template does not show the {lost}{named} of message {part.message + 1} ({message['role']}"
                f"{', in tool_calls' * bool(named)}), which would be lost",
                way_out="use a template that shows it (--chat-template), or leave such records out (--on-error skip)",
            )
        answered = {edge.part.message for edge in whole.places if edge.part.kind != "reasoning"}
        for place in conversation.trained:
            if place not in answered:
                raise BadRecordError(f"the answer or completion in message {place + 1} is empty, and would be learned")


def _places_in(rendering: Rendering, message: int) -> list[int]:
    """Where it first shows each edge of a message's parts."""
    return [found[0] for edge, found in rendering.places.items() if edge.part.message == message and found]


def _check_only_answers(whole: Rendering, conversation: Conversation, turns: list[Turn]) -> None:
    trained = set(conversation.trained)
    for edge, found in whole.places.items():
        if edge.part.message not in trained and any(turn.start < at < turn.stop for turn in turns for at in found):
            role = conversation.messages[edge.part.message]["role"]
            raise BadRecordError(
                f"the template puts message {edge.part.message + 1} ({role}) into an answer, where it would get a loss"
            )
