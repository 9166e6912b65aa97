import csv
import json
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import megatron_ext as mx
from tests.helpers import command
from tests.preprocess import folders

LLAMA = """{{- bos_token }}
{%- for m in messages %}
    {%- if m.role == 'system' and not loop.first %}{{ raise_exception('the system speaks first') }}{% endif %}
    {{- '<h>' + m.role + '</h>\\n\\n' + m.content | trim + '<eot>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<h>assistant</h>\\n\\n' }}{% endif %}"""
# As Qwen3, it keeps only the last turn's reasoning, so a conversation's start is not the start of its text.
QWEN = """{%- if tools %}{{ '<h>tools\\n' + tools | tojson + '<eot>\\n' }}{% endif %}
{%- for m in messages %}
    {{- '<h>' + m.role + '\\n' }}
    {%- if m.role == 'assistant' and loop.last %}{{ '<think>' + m.get('reasoning', '') + '</think>' }}{% endif %}
    {{- m.content }}
    {%- for call in m.tool_calls %}{{ call | tojson }}{% endfor %}
    {{- '<eot>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<h>assistant\\n' }}{% endif %}"""
MARKED = """{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' %}{% generation %}{{ m.content }} END
{% endgeneration %}{% else %}{{ m.content }}{{ '\\n' }}{% endif %}{% endfor %}"""


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


CHATS = [
    {"messages": [{"role": "system", "content": "Be brief."}, *turns("the same", "the same", "日本?", " 🙂 \n")]},
    {"messages": [*turns("a"), {"role": "assistant", "content": "<b>", "reasoning": "hm"}, *turns("b", "c")]},
]


def tokenizer(template, name="t"):
    special = [(folders.END, 257), ("<h>", 258), ("</h>", 259), ("<eot>", 260)]
    settings = {"bos_token": folders.END, "eos_token": "<eot>", "tokenizer_class": "PreTrainedTokenizerFast"}
    main = folders.tokenizer_json(special, folders.template(start=special[0]))
    return folders.write_folder(
        {"tokenizer.json": main, "tokenizer_config.json": settings | {"chat_template": template}}, name
    )


def preprocess(records, name="t", flags="", file="in.jsonl", key="messages"):
    """For each conversation, its ids and the stretches of text with loss."""
    if records:
        Path(file).write_text("".join(json.dumps(each) + "\n" for each in records))
    status, output = command(
        "preprocess --chat --output-prefix out --workers 1 --overwrite --input", file, "--tokenizer", name, flags
    )
    assert status == 0, output
    numbers = range(len(mx.Corpus(f"out_{key}_document")))
    shown = json.loads(command(f"inspect out_{key}_document --json --documents", list(numbers))[1])["shown"]
    return [each["tokens"] for each in shown], [each["with_loss"] for each in shown]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (LLAMA, [["the same<eot>", "🙂<eot>"], ["<b><eot>", "c<eot>"]]),
        (QWEN, [["the same<eot>", "<think></think> 🙂 \n<eot>"], ["<b><eot>", "<think></think>c<eot>"]]),
        (
            MARKED,
            [
                ["assistant: the same END", "assistant:  🙂 \n END\n<eot>"],
                ["assistant: <b> END", "assistant: c END\n<eot>"],
            ],
        ),
    ],
    ids=["llama", "qwen", "marked"],
)
def test_the_loss_is_on_the_assistants_turns_and_their_ends(template, expected):
    assert preprocess(CHATS, tokenizer(template))[1] == expected


@pytest.mark.parametrize(
    "template",
    [LLAMA, QWEN, pytest.param(None, marks=pytest.mark.hub)],
    ids=["llama", "qwen", "smollm2"],
)
def test_the_ids_are_those_of_transformers(template):
    transformers = pytest.importorskip("transformers")
    name = tokenizer(template) if template else "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        theirs = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip("the hub is out of reach")
    ids, with_loss = preprocess(CHATS, name)
    assert ids == [theirs.apply_chat_template(each["messages"], each.get("tools"))["input_ids"] for each in CHATS]
    assert template or with_loss[0] == ["the same<|im_end|>", " 🙂 \n<|im_end|>"]


def test_every_usual_spelling_of_a_conversation_gives_the_same():
    tokenizer(LLAMA)
    expected = preprocess([{"messages": turns("q", "a")}])
    parts = [{"role": "User", "content": [{"type": "text", "text": "q"}]}, {"Role": "ASSISTANT", "Content": "a"}]
    for record in (
        {"conversations": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]},
        {"Messages": parts},
        {"messages": json.dumps(parts)},
        {"prompt": "q", "completion": "a"},
        {"prompt": parts[:1], "completion": parts[1:]},
    ):
        assert preprocess([record]) == expected
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"prompt": "q", "completion": "a"}]), "in.parquet")
    assert preprocess(None, file="in.parquet") == expected
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"id": 1, "messages": turns("q", "a")}]), "in.parquet")
    assert preprocess(None, file="in.parquet") == expected
    with open("in.csv", "w") as file:
        csv.writer(file, delimiter=";").writerows([["Id", "Completion", "Prompt"], [], [1, "a", "q"]])
    assert preprocess(None, file="in.csv") == expected
    assert preprocess([{"in": "q", "out": "a"}], flags="--json-keys in out") == expected
    assert preprocess([{"chat": parts}], flags="--json-keys chat", key="chat") == expected


def test_earlier_answers_in_a_prompt_and_those_of_weight_0_get_no_loss():
    records = [{"prompt": turns("a", "b", "c"), "completion": "d"}, {"messages": turns("a", "b", "c", "d")}]
    records[1]["messages"][1]["weight"] = 0
    assert preprocess(records, tokenizer(LLAMA), "--append-eod")[1] == [["d<eot>"]] * 2


def test_a_template_from_a_file_wins_and_a_new_one_makes_the_corpus_anew():
    tokenizer(LLAMA)
    Path("t/chat_template.jinja").write_text(QWEN)
    Path("own.jinja").write_bytes(MARKED.replace("\n", "\r\n").encode("utf-8-sig"))
    assert preprocess([{"messages": turns("q", "a")}])[1] == [["<think></think>a<eot>"]]
    assert preprocess(None, flags="--chat-template own.jinja")[1] == [["assistant: a END\n<eot>"]]
    assert preprocess(None, "bytes", "--chat-template own.jinja")[1] == [["assistant: a END\n<eod>"]]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"text": "a"}, "no 'messages'"),
        ({"messages": turns("q")}, "no turn of the assistant"),
        ({"messages": "hello"}, "not a list of messages"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "role 'narrator'"),
        ({"messages": turns([{"type": "image"}], "a")}, "not a text"),
        ({"messages": [*turns("q", "a"), {"role": "system", "content": "s"}]}, "the system speaks first"),
        ({"messages": turns("q", "\ud800")}, "lone surrogate"),
    ],
)
def test_a_bad_conversation_is_named_or_skipped(record, cause):
    assert len(preprocess([CHATS[0], record], tokenizer(LLAMA), "--on-error skip")[0]) == 1
    with pytest.raises(mx.CorpusError, match=f"line 2: .*{cause}"):
        mx.build_corpus("in.jsonl", "other", tokenizer="t", chat=True, workers=1)


@pytest.mark.parametrize(
    ("template", "cause"),
    [("", "no chat template"), ("{% if %}", "cannot be used"), ("hi", "0 times"), ("{{ messages.pop() }}", "unsafe")],
)
def test_a_bad_template_is_refused(template, cause):
    Path("in.jsonl").write_text(json.dumps(CHATS[0]))
    with pytest.raises(mx.ConfigError, match=cause):
        mx.build_corpus("in.jsonl", "out", tokenizer=tokenizer(template), chat=True)


def test_many_parts_and_workers_put_each_mask_in_its_place(monkeypatch):
    monkeypatch.setattr("megatron_ext.preprocess.read.chunks._SMALLEST_CHUNK", 512)
    Path("in.jsonl").write_text(
        "".join(json.dumps({"prompt": "q" * n, "completion": "A" * n}) + "\n" for n in range(1, 301))
    )
    (summary,) = mx.build_corpus("in.jsonl", "out", tokenizer=tokenizer(LLAMA), chat=True, workers=2)
    corpus = mx.Corpus(summary.prefix)
    assert command("verify", summary.prefix)[0] == 0
    assert all(np.array_equal(corpus[n][corpus.loss_mask(n)], [65] * (n + 1) + [260]) for n in range(300))
