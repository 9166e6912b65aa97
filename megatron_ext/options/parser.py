"""The command line of an `Options` class, in both directions."""

import argparse
import difflib
from collections.abc import Collection, Sequence
from typing import Any, Generic, TypeVar

from megatron_ext.errors import ConfigError
from megatron_ext.options.fields import REQUIRED, Option, Options, options_of

OptionsT = TypeVar("OptionsT", bound=Options)
CONFIG = "config"
"""An option of this name is the path of a configuration file, whose values the flags override."""


class Parser(argparse.ArgumentParser, Generic[OptionsT]):
    """argparse splits the words and prints the help. The options' types read the values."""

    def __init__(
        self, kind: type[OptionsT], prog: str | None = None, description: str | None = None, *, shows_all: bool = False
    ) -> None:
        super().__init__(prog, description=description, allow_abbrev=False)
        self.kind = kind
        self.options = options_of(kind)
        hidden = set() if shows_all else kind.rarely_used()
        if hidden:
            help = f"also show the {len(hidden)} other flags"
            self.add_argument("--help-all", action=_HelpAll, nargs=0, default=argparse.SUPPRESS, help=help)
        sections: dict[str | None, argparse._ActionsContainer] = {None: self}
        for each in self.options.values():
            if each.title not in sections:
                sections[each.title] = self.add_argument_group(each.title)
            _add(sections[each.title], each, is_hidden=each.name in hidden)
        if len(self.options) > 40:
            self.usage = "%(prog)s FLAGS (see --help)"

    def parse(self, words: Sequence[str]) -> OptionsT:
        """The options that `words` give. An unknown flag exits as argparse does; a bad value is a `ConfigError`."""
        unset = argparse.Namespace(**dict.fromkeys(self.options))  # or argparse would fill in the defaults
        values: dict[str, object] = {}
        errors: dict[str, str] = {}
        texts, unknown = self.parse_known_args(words, unset)
        for name, text in vars(texts).items():
            flag = self.options[name].flag
            if isinstance(text, bool):
                values[name] = text
            elif text is not None:
                try:
                    values[name] = self.options[name].type.read(text, flag)
                except ConfigError as error:
                    errors[flag] = str(error)
        unknown_flags = [word.partition("=")[0] for word in unknown if word.startswith("--")]
        lines = [*errors.values(), *filter(None, [self.kind.why_not([*unknown_flags, *errors])])]
        if unknown:
            self.error(
                "\n".join([f"unrecognized arguments: {' '.join(unknown)}", *lines, *self._advice(unknown_flags)])
            )
        if errors:
            raise ConfigError("\n".join(lines))
        if CONFIG in values:
            values = self._over_file(values)
        return self.kind.from_values(values)

    def _advice(self, unknown_flags: list[str]) -> list[str]:
        """For the flags that the options do not explain."""
        lines = []
        for flag in unknown_flags:
            nearest = difflib.get_close_matches(flag, self._option_string_actions, n=1, cutoff=0.85)
            if nearest and not self.kind.why_not([flag]):
                lines.append(f"{flag}: did you mean {nearest[0]}?")
        if unknown_flags and not self.kind.why_not(unknown_flags):
            lines += self.kind.advice_on_unknown_flags()
        return lines

    def _over_file(self, flags: dict[str, object]) -> dict[str, object]:
        from megatron_ext.options import config_file  # YAML takes a while to import

        stored = config_file.read(str(flags[CONFIG]), self.options, self.kind.why_not)
        if CONFIG in stored:
            raise ConfigError(f"{flags[CONFIG]} names another configuration file. Put all settings into one.")
        replaced = {self.options[name].declared.one_of for name in flags} - {None}
        kept = {name: value for name, value in stored.items() if self.options[name].declared.one_of not in replaced}
        return kept | flags


class _HelpAll(argparse.Action):
    def __call__(self, parser: Any, *_: object, **__: object) -> None:
        Parser(parser.kind, parser.prog, parser.description, shows_all=True).print_help()
        parser.exit()


def help_of(option: Option) -> str:
    """The declared help, with the valid range and the default."""
    notes = []
    if option.type.range:
        notes.append(option.type.rule)
    if option.declared.off:
        notes.append(f"{option.declared.off[0]} turns it off")
    if option.type.item is not bool and option.default not in (None, (), REQUIRED):
        default = " ".join(map(str, option.default)) if isinstance(option.default, tuple) else option.default
        notes.append(f"default: {default}")
    return f"{option.declared.help} ({'; '.join(notes)})" if notes else option.declared.help


def _add(section: argparse._ActionsContainer, option: Option, is_hidden: bool) -> None:
    declared = option.declared
    optional = option.default is not REQUIRED
    settings: dict[str, Any] = {"help": argparse.SUPPRESS if is_hidden else help_of(option).replace("%", "%%")}
    if optional:
        settings["default"] = list(option.default) if isinstance(option.default, tuple) else option.default
    if option.type.item is bool:
        action = "store_false" if option.default else "store_true"
        section.add_argument(option.flag, *declared.aliases, dest=option.name, action=action, **settings)
        if declared.off:
            section.add_argument(
                *declared.off, dest=option.name, action="store_false", default=None, help=argparse.SUPPRESS
            )
        return
    settings["metavar"] = declared.metavar
    if option.type.choices:
        settings["metavar"] = "{" + ",".join(option.type.choices) + "}"
    nargs = declared.nargs or option.type.words
    if declared.positional:
        if optional and not declared.nargs:
            nargs = "*" if nargs else "?"
        section.add_argument(option.name, nargs=nargs, **settings)
        return
    if nargs == 1:  # a list that takes one word at each use of its flag
        settings["action"] = "extend"
    elif option.type.repeated:
        settings["action"] = "append"
    elif declared.extend:
        settings["action"] = "extend"
    settings |= {"dest": option.name, "nargs": nargs, "const": declared.const, "required": not optional}
    section.add_argument(option.flag, *declared.aliases, **settings)
    for shorthand, value in declared.shorthands.items():
        help = argparse.SUPPRESS if is_hidden else f"short for {option.flag} {value}"
        section.add_argument(shorthand, dest=option.name, action="store_const", const=value, help=help)


def to_words(options: Options, leave_out: Collection[str] = ()) -> list[str]:
    """The flags that give `options` again, but for defaults, positional arguments and the names in `leave_out`."""
    words: list[str] = []
    for option, value in options.items():
        if value == option.default or option.declared.positional or option.name in leave_out:
            continue
        if option.type.item is bool:
            words.append(option.declared.off[0] if option.declared.off and not value else option.flag)
        elif not isinstance(value, tuple):
            words.append(f"{option.flag}={value}")  # in one word, as a value may begin with a dash
        elif option.declared.extend or option.declared.nargs == 1:
            words += [f"{option.flag}={item}" for item in value]
        elif option.type.repeated:
            for use in value:
                words += [option.flag, *map(str, use)]
        else:
            words += [option.flag, *map(str, value)]
    return words
