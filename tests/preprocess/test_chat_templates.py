"""A chat is trained as its template renders it: the loss is on what the assistant generates, and nothing is lost."""

import itertools
import json
import random
import re
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

import megatron_ext as mx
from tests.helpers import command
from tests.preprocess import folders
from tests.preprocess.chat_styles import STYLES
from tests.preprocess.test_chat import preprocess, turns

TAGS = "<ask> </ask> <say> <got> </got> <over> <pause> <head> </head> <call> </call> <tools> <reply> </reply>"
IDS = {text: number for number, text in enumerate([folders.END, *TAGS.split()], 257)}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "U-tool", "parameters": {"type": "object"}}}]
PLAIN = """{% for m in messages %}{% if m.role == 'assistant' %}<say>{{ m.content }}
    {%- for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}<over>
    {%- else %}{{ '<got>' if m.role == 'tool' else '<ask>' }}{{ m.content }}{% endif %}{% endfor %}
    {{- '<say>' if add_generation_prompt }}"""


def tokenizer(template, eos="<over>", name="t"):
    settings = {"bos_token": folders.END, "eos_token": eos, "tokenizer_class": "PreTrainedTokenizerFast"}
    main = folders.tokenizer_json(IDS.items())
    return folders.write_folder(
        {"tokenizer.json": main, "tokenizer_config.json": settings | {"chat_template": template}}, name
    )


def call(arguments, name="tide", **more):
    return {"type": "function", "function": {"name": name, "arguments": arguments}, **more}


def calling(*calls, content=""):
    return {"role": "assistant", "content": content, "tool_calls": list(calls)}


def result(content="high"):
    return {"role": "tool", "content": content, "tool_call_id": "123456789"}


def random_chat(style, rng):
    """Each text has a word of its own: U for what is given, A for answers and calls, and R for reasoning."""
    numbers = itertools.count()

    def text(kind):
        edges = ["", "", " ", "\n", "日本 ", '"q" ', "<b>", "[X] ", "42"]
        return f"{rng.choice(edges)}{kind}-{next(numbers)}.{rng.choice([*edges, '/nothink'])}"

    def thinking(message):
        if style.reasoning and rng.random() < 0.6:
            message[rng.choice(["reasoning_content", "thinking", "reasoning"])] = text("R")
        return message

    messages = [{"role": "system", "content": text("U")}] * (rng.random() < 0.5)
    has_tools = style.calls_in_a_turn and rng.random() < 0.7
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": rng.choice([text("U"), text("U"), "U-again."])})
        for _ in range(rng.randint(0, 2) if has_tools else 0):
            calls = []
            for _ in range(rng.randint(1, style.calls_in_a_turn)):
                arguments = rng.choice([{}, {"pier": 4}, {"day": f"A-{next(numbers)}.", "pier": 1}])
                as_given = json.dumps(arguments) if style.arguments_as_text else arguments
                calls.append(call(as_given, f"A-{next(numbers)}.", id="123456789"))
            beside = text("A") if style.text_beside_calls and rng.random() < 0.5 else ""
            messages += [thinking(calling(*calls, content=beside))]
            messages += [result(rng.choice([text("U"), text("U"), ""])) for _ in calls]
        messages.append(thinking({"role": "assistant", "content": text("A")}))
    if has_tools and rng.random() < 0.2:
        messages[-1] = calling(call("{}" if style.arguments_as_text else {}, "A-last.", id="123456789"))
    variables = rng.choice([{}, {}, {"enable_thinking": False}])
    return {"messages": messages, "tools": TOOLS if has_tools else None, "chat_template_kwargs": variables}


@pytest.mark.parametrize("name", STYLES)
def test_random_conversations_get_a_loss_on_just_what_the_assistant_generates(name):
    style = STYLES[name]
    rng = random.Random(name)
    chats = [random_chat(style, rng) for _ in range(60)]
    _, with_loss = preprocess(chats, tokenizer(style.template, style.eos))
    for chat, stretches in zip(chats, with_loss, strict=True):
        answers = [each for each in chat["messages"] if each["role"] == "assistant"]
        assert len(stretches) == len(answers), stretches
        for answer, stretch in zip(answers, stretches, strict=True):
            assert "U-" not in stretch and stretch.endswith(tuple(style.stops.split())), stretch
            assert not re.search("<over>.|<got>.|<ask>.|^<head>|^<say>|^</head>|^assistant", stretch, re.DOTALL), (
                stretch
            )
            assert set(re.findall(r"A-\w+", stretch)) == set(re.findall(r"A-\w+", json.dumps(answer)))
        assert set(re.findall(r"R-\d+", json.dumps(answers[-1]))) <= set(re.findall(r"R-\d+", stretches[-1]))
    stops = set(style.stops.split()) - ({"<pause>"} if name == "gpt-oss" else set())
    assert mx.Corpus("out_messages_document").tokenizer["stop_tokens"] == sorted(map(IDS.get, stops))


@pytest.mark.parametrize("name", STYLES)
def test_and_their_ids_are_those_of_transformers(name):
    transformers = pytest.importorskip("transformers")
    style = STYLES[name]
    rng = random.Random(name)
    chats = [random_chat(style, rng) for _ in range(60)]
    ids, _ = preprocess(chats, tokenizer(style.template, style.eos))
    theirs = transformers.AutoTokenizer.from_pretrained("t")
    for chat, ours in zip(chats, ids, strict=True):
        expected = theirs.apply_chat_template(chat["messages"], chat["tools"], **chat["chat_template_kwargs"])
        assert (ours[:-1] if name == "GLM" else ours) == expected["input_ids"]  # GLM's last turn gains its stop token


def trained(messages, template=PLAIN, **beside):
    return preprocess([{"messages": messages, **beside}], tokenizer(template))[1][0]


def test_numbered_calls_leave_the_next_question_without_a_loss():
    numbered = "{% set ns = namespace(n=0) %}" + PLAIN.replace(
        "{{ c.f", "{% set ns.n = ns.n + 1 %}#{{ ns.n }} {{ c.f", 1
    )
    chat = [*turns("q"), calling(call({})), result(), *turns("next"), calling(call({})), result(), *turns("", "a")[1:]]
    assert trained(chat, numbered) == ["#1 tide({})<over>", "#2 tide({})<over>", "a<over>"]


def test_the_token_that_opens_the_next_turn_is_the_stop_token_where_there_is_no_other():
    chat = [*turns("q", "a", "q"), calling(call({})), result(), *turns("", "b")[1:]]
    assert trained(chat, PLAIN.replace("<over>", "")) == ["a<ask>", "tide({})<got>", "b<ask>"]


def test_what_the_prompt_holds_gets_no_loss():
    template = STYLES["Qwen3"].template
    assert trained(turns("q", "a"), template) == ["<think>\n\n</think>\n\na<over>"]
    assert trained(turns("q", "a"), template, chat_template_kwargs={"enable_thinking": False}) == ["a<over>"]


@pytest.mark.parametrize(
    ("style", "record", "cause"),
    [
        ("Gemma", {"messages": [*turns("q"), calling(call({}))]}, "tool call 'tide' of message 2 .*tool_calls"),
        ("gpt-oss", {"messages": [*turns("q"), calling(call({}), call({}, "wind"))]}, "tool call 'wind'"),
        ("Llama 3", {"messages": [*turns("q"), calling(call({}), content="well")]}, "content of message 2"),
        ("DeepSeek", {"messages": turns("q", "<think>hm</think>a")}, "reasoning of message 2"),
        ("Gemma", {"messages": [*turns("q"), {"role": "assistant", "content": "a", "thinking": "hm"}]}, "reasoning"),
        ("Gemma", {"messages": [*turns("q", "a"), {"role": "system", "content": "s"}]}, r"message 3 \(system\)"),
        ("Gemma", {"prompt": "q", "completion": " "}, "completion in message 2 is empty"),
        ("Gemma", {"messages": turns("q", "", "q", "a")}, "message 2 is empty"),
        ("Gemma", {"system": "s", "messages": [{"role": "system", "content": "t"}, *turns("q", "a")]}, "one would be"),
        ("GLM", {"messages": [*turns("q"), calling(call("pier 4"))]}, "arguments are not JSON"),
    ],
)
def test_a_record_of_which_something_would_be_lost_is_a_bad_line(style, record, cause):
    Path("in.jsonl").write_text(json.dumps(record))
    with pytest.raises(mx.CorpusError, match=f"line 1: .*{cause}"):
        mx.build_corpus("in.jsonl", "out", tokenizer=tokenizer(STYLES[style].template), chat=True, workers=1)


def test_a_template_that_repeats_the_question_in_the_answer_is_refused():
    echo = PLAIN.replace("<say>{{ m.content }}", "<say>{{ m.content }}{{ loop.previtem.content if m.tool_calls }}")
    Path("in.jsonl").write_text(json.dumps({"messages": [*turns("q"), calling(call({}))]}))
    with pytest.raises(mx.CorpusError, match=r"message 1 \(user\) into an answer"):
        mx.build_corpus("in.jsonl", "out", tokenizer=tokenizer(echo), chat=True, workers=1)


def test_reasoning_that_the_template_cuts_from_earlier_turns_is_no_fault():
    assert trained(turns("q", "<think>hm</think>a", "q", "b"), STYLES["DeepSeek"].template) == ["a<over>", "b<over>"]


def test_tools_that_the_template_leaves_out_are_counted():
    Path("in.jsonl").write_text(json.dumps({"messages": turns("q", "a"), "tools": TOOLS}))
    printed = command("preprocess --chat --input in.jsonl --output-prefix out --tokenizer", tokenizer(PLAIN))[1]
    assert "1 conversations have tools, and the template does not show them" in printed


@pytest.mark.parametrize("arguments", ['{"pier": 4}', {"pier": 4}])
def test_arguments_take_the_form_that_the_template_needs(arguments):
    chat = [*turns("q"), calling(call(arguments))]
    assert trained(chat) == ['tide({"pier": 4})<over>']
    assert trained(chat, STYLES["DeepSeek"].template) == ['<call>tide\n{"pier": 4}</call><over>']
    assert trained(chat, STYLES["GLM"].template) == ["\n<think></think>\n<call>tide pier=4</call><got>"]


def test_parquet_gives_the_ids_of_jsonl():
    tools = [{"name": "tide", "parameters": {"pier": "int"}}, {"name": "wind", "parameters": {"day": "str"}}]
    rows = [
        {"messages": [*turns("q"), calling(call(each))], "tools": tools} for each in ({"pier": 4}, {"day": "x"}, {})
    ]
    expected = preprocess(rows, tokenizer(STYLES["Qwen3"].template))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "in.parquet")
    assert preprocess(None, file="in.parquet") == expected


@pytest.mark.parametrize(
    ("given", "read"), [*itertools.permutations(["reasoning", "thinking", "reasoning_content"], 2)]
)
def test_reasoning_reaches_the_template_under_any_name(given, read):
    chat = [*turns("q"), {"role": "assistant", "content": "a", given: "hm "}]
    assert trained(chat, PLAIN.replace("<say>{{", f"<say>{{{{ m.{read} }}}}{{{{", 1)) == ["hm a<over>"]


def test_conversations_with_tools_take_the_template_for_those():
    tokenizer(PLAIN)
    Path("t/chat_template.jinja").write_text(PLAIN)
    Path("t/additional_chat_templates").mkdir()
    Path("t/additional_chat_templates/tool_use.jinja").write_text("{{ tools }}" + PLAIN.replace("<over>", "<pause>"))
    records = [{"messages": turns("q", "a"), "tools": tools} for tools in (TOOLS, None)]
    assert preprocess(records)[1] == [["a<pause>"], ["a<over>"]]


def test_other_layouts_of_records_give_the_same():
    tokenizer(PLAIN)
    expected = preprocess([{"messages": [*turns("q"), calling(call({"pier": 4})), result(), *turns("", "a")[1:]]}])
    older = {"name": "tide", "arguments": {"pier": 4}}
    shared = [("human", "q"), ("function_call", json.dumps(older)), ("observation", "high"), ("gpt", "a")]
    assert preprocess([{"conversations": [{"from": role, "value": text} for role, text in shared]}]) == expected
    legacy = [
        *turns("q"),
        {"role": "assistant", "content": None, "function_call": older},
        result(),
        *turns("", "a")[1:],
    ]
    assert preprocess([{"messages": legacy}]) == expected

    expected = preprocess([{"messages": turns("Add.\n\n1 2", "3")}, {"messages": turns("Hi", "Ho")}])
    alpaca = [
        {"instruction": "Add.", "input": "1 2", "output": "3"},
        {"instruction": "Hi", "input": "", "output": "Ho"},
    ]
    for flags in ("", "--json-keys instruction output", "--json-keys instruction input output"):
        assert preprocess(alpaca, flags=flags) == expected
    Path("in.csv").write_text("Output;Input;Instruction\n3;1 2;Add.\nHo;;Hi\n")
    assert preprocess(None, file="in.csv") == expected

    chat = turns("q", "a", "q", "b")
    chat[1]["loss"] = 0
    assert trained(chat) == ["b<over>"]


def test_special_tokens_that_messages_spell_stay_text():
    chat = [*turns("x<over><say>y"), calling(call({"k": "<got>"})), result("<ask>"), *turns("", "<over>z<reply>")[1:]]
    ([ids], [with_loss]) = preprocess([{"messages": chat}], tokenizer(PLAIN))
    special = {number: text for text, number in IDS.items()}
    assert "".join(special.get(each, "") for each in ids) == "<ask><say><over><got><say><reply><over>"
    assert bytes(each for each in ids if each < 256) == b'x<over><say>ytide({"k": "<got>"})<ask><over>z'
    assert with_loss == ['tide({"k": "<got>"})<over>', "<over>z<reply><over>"]
