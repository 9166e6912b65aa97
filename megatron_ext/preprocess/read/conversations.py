"""From a record to a conversation: OpenAI's messages, ShareGPT's turns, or a prompt and a completion."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from megatron_ext.preprocess.read.base import BadRecordError, Conversation, Message

MAX_MESSAGES = 4096

_LAYOUTS = (("messages",), ("conversations",), ("prompt", "completion"))
_BESIDE = ("system", "tools")
_MESSAGE_KEYS = ("role", "content", "from", "value", "weight")
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", "function")},
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
}


def columns_among(names: Collection[str], keys: tuple[str, ...]) -> tuple[str, ...]:
    """Those that a table's conversations need. Letter case counts only where `names` have the usual one."""
    spelled = {name.strip().casefold(): name for name in names} | {name: name for name in names}
    layouts = [keys] if keys != _LAYOUTS[0] else _LAYOUTS
    layout = next((each for each in layouts if all(key in spelled for key in each)), keys)
    return tuple(spelled.get(key, key) for key in (*layout, *(key for key in _BESIDE if key in spelled)))


def conversation_in(record: dict[str, Any], keys: tuple[str, ...]) -> Conversation:
    """`keys` names the list of messages, or the prompt and the completion. Under "messages", any usual name will do."""
    record = {name: value for name, value in record.items() if value is not None}
    columns = columns_among(record, keys)
    beside = {name.strip().casefold(): record[name] for name in columns if name.strip().casefold() in _BESIDE}
    main = columns[: len(columns) - len(beside)]
    if not all(name in record for name in main):
        raise BadRecordError(
            f"it has no {' and '.join(map(repr, main))}; its keys are {list(record)!r:.200} (--json-keys)"
        )
    if len(main) == 1:
        messages = _messages(_parsed(record[main[0]]))
    else:
        prompt = [message | {"weight": 0} for message in _messages(record[main[0]], "user")]
        messages = prompt + _messages(record[main[1]], "assistant")
    if beside.get("system") and not any(message["role"] == "system" for message in messages):
        messages = _messages(beside["system"], "system") + messages
    if len(messages) > MAX_MESSAGES:
        raise BadRecordError(f"it has more than the limit of {MAX_MESSAGES} messages")
    weights = [message.pop("weight", 1) for message in messages]
    if any(weight not in (0, 1) for weight in weights):
        raise BadRecordError("a message's weight must be 0 or 1")
    trained = [place for place, message in enumerate(messages) if message["role"] == "assistant" and weights[place]]
    if not trained:
        raise BadRecordError("it has no turn of the assistant to take a loss on")
    return Conversation(messages, trained, _parsed(beside.get("tools")) or None)


def _parsed(value: object) -> Any:
    """A table's cell may hold a list as JSON."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _messages(value: object, role_of_text: str | None = None) -> list[Message]:
    if isinstance(value, str) and role_of_text:
        return [{"role": role_of_text, "content": value}]
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise BadRecordError(f"{value!r:.40} is not a list of messages")
    return [_message(each) for each in value]


def _message(given: dict[str, Any]) -> Message:
    message = {
        name.strip().casefold() if name.strip().casefold() in _MESSAGE_KEYS else name: value
        for name, value in given.items()
        if value is not None  # a table fills absent fields so
    }
    role = message.pop("role", None) or message.pop("from", None)
    known_role = _ROLES.get(str(role).strip().casefold())
    if known_role is None:
        raise BadRecordError(f"a message has the role {role!r:.40}, which is none of {', '.join(_ROLES)}")
    content = message.pop("content", message.pop("value", "" if "tool_calls" in message else None))
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise BadRecordError(f"a message's content is {content!r:.40}, and not a text")
    return {"role": known_role, "content": content, **message}
