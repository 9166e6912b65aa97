"""From a record to a conversation: OpenAI's messages, ShareGPT's turns, a prompt and a completion, or Alpaca's."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from megatron_ext.preprocess.read.base import REASONING_KEYS, BadRecordError, Conversation, Message

MAX_MESSAGES = 4096

_LAYOUTS = (("messages",), ("conversations",), ("prompt", "completion"), ("instruction", "output"))
_BESIDE = ("system", "tools", "functions", "documents", "chat_template_kwargs")
_BESIDE_AN_INSTRUCTION = ("input", "history")
_WEIGHT_KEYS = ("weight", "loss", "loss_mask", "train", "training")
_MESSAGE_KEYS = ("role", "content", "from", "value", "tool_calls", "function_call", *_WEIGHT_KEYS, *REASONING_KEYS)
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", "function")},
    **dict.fromkeys(("gpt", "chatgpt", "bot", "chatbot", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
    "human": "user",
}


def columns_among(names: Collection[str], keys: tuple[str, ...]) -> tuple[str, ...]:
    """Those that a table's conversations need."""
    main, beside = _columns(names, keys)
    return (*main, *beside.values())


def _columns(names: Collection[str], keys: tuple[str, ...]) -> tuple[list[str], dict[str, str]]:
    """Those of the messages, and the others by their usual names. Case counts only where `names` differ in it."""
    spelled = {name.strip().casefold(): name for name in names} | {name: name for name in names}
    layouts = [keys] if keys != _LAYOUTS[0] else _LAYOUTS
    layout = next((each for each in layouts if all(key in spelled for key in each)), keys)
    others = _BESIDE + (_BESIDE_AN_INSTRUCTION if layout[0].casefold() == "instruction" else ())
    main = [spelled.get(key, key) for key in layout]
    return main, {key: spelled[key] for key in others if key in spelled and spelled[key] not in main}


def conversation_in(record: dict[str, Any], keys: tuple[str, ...]) -> Conversation:
    """`keys` names the messages, or the prompt's parts and the completion. For "messages", any usual name does."""
    record = dict.fromkeys(keys[1:-1], "") | {name: value for name, value in record.items() if value is not None}
    main, others = _columns(record, keys)
    if not all(name in record for name in main):
        raise BadRecordError(
            f"it has no {' and '.join(map(repr, main))}; its keys are {list(record)!r:.200} (--json-keys)"
        )
    beside = {key: record[name] for key, name in others.items() if record[name]}
    if len(main) == 1:
        messages = _messages(_parsed(record[main[0]]))
    else:
        parts = [record[name] for name in main[:-1]] + ([beside["input"]] if "input" in beside else [])
        prompt = [message | {"weight": 0} for message in _messages(_joined(parts), "user")]
        messages = _history(beside.get("history", [])) + prompt + _messages(record[main[-1]], "assistant")
    if "system" in beside:
        messages = _with_system(_messages(beside["system"], "system"), messages)
    if len(messages) > MAX_MESSAGES:
        raise BadRecordError(f"it has more than the limit of {MAX_MESSAGES} messages")
    weights = [[message.pop(key, 1) for key in _WEIGHT_KEYS] for message in messages]
    if any(weight not in (0, 1) for of_message in weights for weight in of_message):
        raise BadRecordError("a message's weight or loss must be 0 or 1")
    trained = [place for place, each in enumerate(messages) if each["role"] == "assistant" and all(weights[place])]
    if not trained:
        raise BadRecordError("it has no turn of the assistant to take a loss on")
    return Conversation(messages, trained, _variables(beside))


def _parsed(value: object) -> Any:
    """A table's cell may hold JSON, or a list of such texts."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    if isinstance(value, list):
        return [_parsed(each) if isinstance(each, str) else each for each in value]
    return value


def _joined(parts: list[object]) -> object:
    if len(parts) == 1:
        return parts[0]
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) < len(parts):
        raise BadRecordError(f"the parts of its prompt are {parts!r:.80}, and not all texts")
    return "\n\n".join(filter(None, texts))


def _history(value: object) -> list[Message]:
    pairs = _parsed(value)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRecordError(f"its history is {value!r:.40}, and no list of [question, answer]")
    return [each for asked, said in pairs for each in _messages(asked, "user") + _messages(said, "assistant")]


def _with_system(system: list[Message], messages: list[Message]) -> list[Message]:
    own = [message["content"] for message in messages if message["role"] == "system"]
    if not own:
        return system + messages
    if any(message["content"].strip() not in "".join(own) for message in system):
        raise BadRecordError("its 'system' is not the system message among its messages, so one would be lost")
    return messages


def _variables(beside: dict[str, Any]) -> dict[str, Any]:
    given = _parsed(beside.get("chat_template_kwargs", {}))
    if not isinstance(given, dict) or given.keys() & {"messages", "add_generation_prompt"}:
        raise BadRecordError(f"its chat_template_kwargs must be further variables of the template, not {given!r:.60}")
    tools = _parsed(beside.get("tools"))
    if not tools and isinstance(functions := _parsed(beside.get("functions")), list):
        tools = [{"type": "function", "function": each} for each in functions]
    documents = _parsed(beside.get("documents"))
    if not isinstance(documents, list) or not all(isinstance(each, dict) for each in documents):
        documents = None  # not those of transformers' templates, so a column like any other
    return {"tools": tools or None, "documents": documents or None} | given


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
    spelled_role = message.pop("role", None) or message.pop("from", None)
    role = _ROLES.get(str(spelled_role).strip().casefold())
    if role is None:
        raise BadRecordError(f"a message has the role {spelled_role!r:.40}, which is none of {', '.join(_ROLES)}")
    content = message.pop("content", message.pop("value", None))
    calls = _parsed(message.pop("tool_calls", None)) or _as_tool_calls(message.pop("function_call", None))
    if role == "call":
        role, content, calls = "assistant", "", calls or _as_tool_calls(content)
    if calls:
        if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
            raise BadRecordError(f"a message's tool_calls are {calls!r:.40}, and no list of calls")
        message["tool_calls"] = calls
    reasoning = [message[key] for key in REASONING_KEYS if key in message]
    if not all(isinstance(each, str) for each in reasoning) or len(set(reasoning) - {""}) > 1:
        raise BadRecordError(f"a message must have one text as its {' or '.join(REASONING_KEYS)}")
    if reasoning:
        message |= dict.fromkeys(REASONING_KEYS, max(reasoning))
    return {"role": role, "content": _text("" if content is None and calls else content), **message}


def _text(content: object) -> str:
    if isinstance(content, list) and all(isinstance(x, dict) and isinstance(x.get("text"), str) for x in content):
        return "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise BadRecordError(f"a message's content is {content!r:.40}, and not a text")
    return content


def _as_tool_calls(value: object) -> list[dict[str, Any]]:
    """From the older form: a name with its arguments, or a list of those, perhaps as JSON."""
    parsed = _parsed(value) or []
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise BadRecordError(f"a function call is {value!r:.60}, and no JSON with a name and arguments")
    return [{"type": "function", "function": call} for call in calls]
