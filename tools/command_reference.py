"""A MkDocs hook that writes the reference of every command's flags, and the list of refused ones, from the code."""

import html
import re
from collections.abc import Iterator

from megatron_ext import cli
from megatron_ext.job import flags
from megatron_ext.job.training_options import TrainerOptions
from megatron_ext.options import Options
from megatron_ext.options.fields import REQUIRED, Option, options_of

COMMANDS_MARKER = "<!-- commands -->"
REFUSALS_MARKER = "<!-- refused flags -->"
TRAINER_MARKER = "<!-- trainer options -->"
RECIPE = "pretrain"


def on_page_markdown(markdown: str, **_: object) -> str:
    """MkDocs calls this for each page. The text takes the place of its marker."""
    if COMMANDS_MARKER in markdown:
        lines = (line for command in cli.COMMANDS for line in _section(command))
        markdown = markdown.replace(COMMANDS_MARKER, "\n".join(lines))
    markdown = markdown.replace(TRAINER_MARKER, "\n".join(_trainer_options()))
    return markdown.replace(REFUSALS_MARKER, "\n".join(_refusals()))


def _refusals() -> Iterator[str]:
    yield "| Flags | Reason |"
    yield "|---|---|"
    for rule in flags.TABLE:
        if isinstance(rule, flags.Refused):
            yield f"| {', '.join(map(_code, rule.patterns.split()))} | {_text(rule.reason)} |"


def _trainer_options() -> Iterator[str]:
    yield "| Keyword | Default | Flag | Meaning |"
    yield "|---|---|---|---|"
    for option in options_of(TrainerOptions).values():
        meaning = "with False, " * (option.default is True) + option.declared.help.removeprefix("ours: ")
        yield f"| {_code(option.name)} | {_code(repr(option.default))} | {_code(option.flag)} | {_text(meaning)} |"


def _section(command: str) -> Iterator[str]:
    summary = cli.COMMANDS[command]
    yield f"## {command}\n"
    yield f"{summary[0].upper()}{summary[1:]}.\n"
    options = options_of(_options_class(command))
    shown = list(options.values())
    recipe = options_of(_options_class(RECIPE))
    if command != RECIPE and recipe.keys() <= options.keys():
        yield f"It also takes all flags of [{RECIPE}](#{RECIPE}).\n"
        shown = [option for option in shown if option.name not in recipe]
    by_title: dict[str | None, list[Option]] = {}
    for option in sorted(shown, key=lambda option: option.title is not None):
        by_title.setdefault(option.title, []).append(option)
    for title, group in by_title.items():
        if title:
            yield f"### {command}: {title}\n"
        yield "| Flag | Meaning | Default | Range |"
        yield "|---|---|---|---|"
        for option in group:
            yield f"| {_spellings(option)} | {_meaning(option, options)} | {_default(option)} | {_range(option)} |"
        yield ""


def _options_class(command: str) -> type[Options]:
    return cli.parser_for(command).kind


def _spellings(option: Option) -> str:
    declared = option.declared
    first = option.flag
    if isinstance(declared.metavar, tuple):
        first += " " + " ".join(declared.metavar)
    elif declared.metavar and not declared.positional:
        first += " " + declared.metavar
    if declared.off and not declared.flag:  # the switch can only be turned off
        return "<br>".join(map(_code, declared.off))
    return "<br>".join(map(_code, (first, *declared.aliases, *declared.off)))


def _meaning(option: Option, others: dict[str, Option]) -> str:
    declared = option.declared
    parts = [_text(declared.help)]
    if declared.needs:
        parts.append(f"needs {_code(others[declared.needs].flag)}")
    for shorthand, value in declared.shorthands.items():
        parts.append(f"{_code(shorthand)} is short for {_code(value)}")
    return "; ".join(parts)


def _default(option: Option) -> str:
    if option.default is REQUIRED:
        return "required"
    if option.type.item is bool or option.default in (None, ()):
        return ""
    if isinstance(option.default, tuple):
        return _code(" ".join(map(str, option.default)))
    return _code(str(option.default))


def _range(option: Option) -> str:
    if option.type.item is bool:
        return "a switch"
    if option.type.choices:
        return ", ".join(map(_code, option.type.choices))
    return option.type.rule


def _code(text: str) -> str:
    return f"<code>{_text(text)}</code>"


def _text(text: str) -> str:
    """Help is plain text, so nothing in it may count as Markdown or end a table's cell."""
    return re.sub(r"[|*_\[\]`\\]", lambda match: f"&#{ord(match[0])};", html.escape(text, quote=False))
