"""Chat templates of our own, each with the habits of one family's. All their tags are special tokens but <think>."""

# ruff: noqa: E501

from typing import NamedTuple


class Style(NamedTuple):
    """A template, the tokens at which its model stops, and what a conversation may hold under it."""

    template: str
    stops: str
    eos: str = "<over>"
    calls_in_a_turn: int = 3
    text_beside_calls: bool = True
    reasoning: bool = False
    arguments_as_text: bool = False


STYLES = {
    # One call a turn and no text beside it, another end after a call, and tools inside the first question.
    "Llama 3": Style(
        """{{ bos_token }}{% for m in messages %}{{ '<head>' + m.role + '</head>\n\n' }}
        {%- if tools and m.role == 'user' and 'user' not in messages[:loop.index0] | map(attribute='role') %}
        {{- tools | tojson(indent=2) }}{% endif %}
        {%- if 'tool_calls' in m %}{% if m.tool_calls | length > 1 %}{{ raise_exception('one call') }}{% endif %}
        {{- m.tool_calls[0].function | tojson }}<pause>
        {%- elif m.role == 'tool' %}{{ m.content | tojson }}<over>{% else %}{{ m.content | trim }}<over>{% endif %}
        {%- endfor %}{% if add_generation_prompt %}{{ '<head>assistant</head>\n\n' }}{% endif %}""",
        "<over> <pause>",
        calls_in_a_turn=1,
        text_beside_calls=False,
    ),
    # Reasoning only after the last question, an empty one in the last turn, and results as one turn of the user.
    "Qwen3": Style(
        """{% set ns = namespace(asked=0) %}{% for m in messages if m.role == 'user' %}{% set ns.asked = m %}{% endfor %}
        {%- set ns.late = false %}{% if tools %}{{ '<head>tools\n' + tools | tojson + '<over>\n' }}{% endif %}
        {%- for m in messages %}
        {%- if m.role == 'tool' %}{{ '<head>user' if loop.previtem.role != 'tool' }}{{ '\n<got>' + m.content }}
        {{- '<over>\n' if loop.last or loop.nextitem.role != 'tool' }}
        {%- else %}{{ '<head>' + m.role + '\n' }}
        {%- if ns.late and (loop.last or m.reasoning_content) %}
        {{- '<think>\n' + m.get('reasoning_content', '') + '\n</think>\n\n' }}{% endif %}{{ m.content }}
        {%- for c in m.tool_calls %}{{ '\n<call>' }}{{ c.function | tojson }}</call>{% endfor %}{{ '<over>\n' }}
        {%- endif %}{% if m is sameas ns.asked %}{% set ns.late = true %}{% endif %}{% endfor %}
        {%- if add_generation_prompt %}{{ '<head>assistant\n' }}
        {{- '<think>\n\n</think>\n\n' if enable_thinking is false }}{% endif %}""",
        "<over>",
        reasoning=True,
    ),
    # No header for the assistant, tools before the last question, ids of nine characters, no result without its call.
    "Mistral": Style(
        """{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}{{ bos_token }}
        {%- for m in messages %}{% if m.role == 'system' %}<head>{{ m.content }}</head>
        {%- elif m.role == 'user' %}{{ '<tools>' + tools | tojson if tools and m == last }}<ask>{{ m.content }}</ask>
        {%- elif m.role == 'tool' %}
        {%- if not loop.previtem.tool_calls and loop.previtem.role != 'tool' %}{{ raise_exception('no call') }}
        {%- endif %}<got>{{ m.tool_call_id }} {{ m.content }}</got>
        {%- elif m.tool_calls %}{% for c in m.tool_calls %}
        {%- if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}
        {{- '<call>' + c.function | tojson + c.id }}{% endfor %}{{ eos_token }}
        {%- else %}{{ ' ' + m.content + eos_token }}{% endif %}{% endfor %}""",
        "<over>",
        text_beside_calls=False,
    ),
    # Arguments are text, no header follows results, tools are not shown, and the prompt opens the reasoning.
    "DeepSeek": Style(
        """{{ bos_token }}{% for m in messages %}{% if m.role == 'system' %}{{ m.content }}
        {%- elif m.role == 'user' %}<ask>{{ m.content }}{% elif m.role == 'tool' %}<got>{{ m.content }}</got>
        {%- else %}{{ '</head>' if loop.previtem.role == 'tool' else '<say>' }}{{ m.content.split('</think>')[-1] }}
        {%- for c in m.tool_calls %}{{ '<call>' + c.function.name + '\n' + c.function.arguments + '</call>' }}
        {%- endfor %}<over>{% endif %}{% endfor %}
        {%- if messages[-1].role == 'tool' %}</head>{% elif add_generation_prompt %}{{ '<say><think>\n' }}{% endif %}""",
        "<over>",
        arguments_as_text=True,
    ),
    # Nothing ends a turn but the next one's opening, and arguments are listed one by one.
    "GLM": Style(
        """{{ bos_token }}{{ '<tools>' + tools | tojson if tools }}{% for m in messages %}
        {%- if m.role == 'assistant' %}{{ '<say>\n<think>' }}
        {{- m.reasoning_content if 'user' not in messages[loop.index:] | map(attribute='role') }}</think>
        {{- '\n' + m.content.strip() if m.content }}{% for c in m.tool_calls %}{{ '\n<call>' + c.function.name }}
        {%- for key, value in c.function.arguments.items() %} {{ key }}={{ value }}{% endfor %}</call>{% endfor %}
        {%- elif m.role == 'tool' %}{{ '<got>' if loop.previtem.role != 'tool' }}{{ '\n' + m.content }}
        {%- else %}{{ '<ask>\n' if m.role == 'user' else '<head>\n' }}{{ m.content }}
        {{- '/nothink' if enable_thinking is false and not m.content.endswith('/nothink') }}{% endif %}{% endfor %}
        {{- '<say>' if add_generation_prompt }}""",
        "<ask> <got>",
        eos="<|endoftext|>",
        reasoning=True,
    ),
    # The system prompt joins the first question, roles must alternate, there are no tools, and EOS ends no turn.
    "Gemma": Style(
        """{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' %}{{ bos_token }}
        {%- for m in messages if m.role != 'system' %}
        {%- if (m.role == 'user') != loop.index is odd %}{{ raise_exception('roles must alternate') }}{% endif %}
        {{- '<head>' + m.role | replace('assistant', 'model') + '\n' }}{{ system if loop.first }}
        {{- m.content | trim + '<over>\n' }}{% endfor %}{{ '<head>model\n' if add_generation_prompt }}""",
        "<over>",
        eos="<|endoftext|>",
        calls_in_a_turn=0,
    ),
    # Calls are numbered throughout, a special token closes the answer before the turn, and a prompt always follows.
    "Command R": Style(
        """{% set ns = namespace(n=0) %}{{ bos_token }}<head><tools>{{ tools | tojson }}<over>{% for m in messages %}
        {%- if m.role != 'assistant' %}<head>{{ '<got>' if m.role == 'tool' else '<ask>' }}{{ m.content | tojson(true) }}
        {%- elif m.tool_calls %}<head><say><call>{% for c in m.tool_calls %}{% set ns.n = ns.n + 1 %}
        {{- '#%d %s %s;' % (ns.n, c.function.name, c.function.arguments | tojson) }}{% endfor %}</call>
        {%- else %}<head><say><reply>{{ m.content }}</reply>{% endif %}<over>{% endfor %}<head><say>""",
        "<over>",
        text_beside_calls=False,
    ),
    # Reasoning is a message of its own that ends as others do, the last answer ends otherwise, and results name calls.
    "gpt-oss": Style(
        """{% set ns = namespace(name=none) %}{{ '<head>tools<say>' + tools | tojson + '<pause>' if tools }}
        {%- for m in messages %}{% if m.role == 'assistant' %}
        {%- set answered = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list %}
        {%- if m.thinking and not answered %}<head>assistant analysis<say>{{ m.thinking }}<pause>{% endif %}
        {%- if m.tool_calls %}{% set ns.name = m.tool_calls[0].function.name %}
        {{- '<head>assistant to=' + ns.name + '<say>' + m.tool_calls[0].function.arguments | tojson }}<call>
        {%- else %}{% set ns.name = none %}<head>assistant final<say>{{ m.content }}
        {{- '<over>' if loop.last and not add_generation_prompt else '<pause>' }}{% endif %}
        {%- elif m.role == 'tool' %}{% if ns.name is none %}{{ raise_exception('no call') }}{% endif %}
        {{- '<head>' + ns.name + ' to=assistant<say>' + m.content | tojson }}<pause>
        {%- else %}<head>{{ m.role }}<say>{{ m.content }}<pause>{% endif %}{% endfor %}
        {{- '<head>assistant' if add_generation_prompt }}""",
        "<over> <call> <pause>",
        calls_in_a_turn=1,
        text_beside_calls=False,
        reasoning=True,
    ),
}
