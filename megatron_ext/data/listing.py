"""One list of corpora, and the ways in which users write it: as words, in a text file, or in a JSON file."""

import json
import os
import re
import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self, TypeVar

from megatron_ext.corpus.reader import normal_prefix
from megatron_ext.errors import ConfigError
from megatron_ext.files import StrPath, read_text

Key = TypeVar("Key", bound=str)

# Unlike in a shell, a quote or a "#" within a word is part of the path, as it is to Megatron.
_WORD = re.compile(
    r"""
    \#.*                                # a comment
    | "(?P<double>[^"]*)"(?!\S)
    | '(?P<single>[^']*)'(?!\S)
    | (?P<bare>(?:\\[ ](?=\S)|\S)+)     # a backslash keeps a space within the word
    """,
    re.VERBOSE,
)


class Entry(NamedTuple):
    """One mention of a corpus in a list. A corpus that is listed twice makes two sources."""

    path: str
    repeat: int  # how often the path came before in the list


@dataclass(frozen=True)
class Listing:
    """A list of corpora.

    Attributes:
        prefixes: The prefixes, as the user spelled them.
        weights: A weight for each prefix, or None.
    """

    prefixes: list[str]
    weights: list[float] | None

    @classmethod
    def parse(cls, words: Sequence[str]) -> Self:
        """Read Megatron's "weight prefix weight prefix", or prefixes alone."""
        words = [each for word in words for each in _separated(word)]
        weights = words[::2]
        if words and len(words) % 2 == 0 and all(map(_is_weight, weights)):
            if all(map(_exists, weights)):
                warnings.warn(
                    f"{weights[0]} is taken as the weight of {words[1]}, though a corpus has that name. "
                    f"If you mean the corpus, write ./{weights[0]}.",
                    stacklevel=2,
                )
            return cls(list(words[1::2]), [float(weight) for weight in weights])
        if not words or any(_is_weight(word) and not _exists(word) for word in words):
            raise ConfigError(
                f"a data path is PREFIX ... or WEIGHT PREFIX WEIGHT PREFIX ...; got {' '.join(words)!r:.200}."
            )
        return cls(list(words), None)

    def entries(self) -> list[Entry]:
        """An entry for each prefix, in order."""
        seen: Counter[str] = Counter()
        entries = []
        for prefix in self.prefixes:
            path = normal_prefix(prefix)
            entries.append(Entry(path, seen[path]))
            seen[path] += 1
        return entries


def read_list_file(path: StrPath) -> Listing:
    """The list in a file of `--data-args-path`."""
    text = read_text(path)
    try:
        return Listing.parse(_words_of(text))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def read_per_split_file(path: StrPath, keys: Collection[Key]) -> dict[Key, Listing]:
    """The lists in a file of `--per-split-data-args-path`, under those of `keys` that have one."""
    text = read_text(path)
    try:
        content = json.loads(text, object_pairs_hook=_object_of)
        if not isinstance(content, dict):
            raise ValueError(f"it holds {json.dumps(content):.60}")
        if unknown := content.keys() - set(keys):
            raise ValueError(f"it has the key {min(unknown)!r}")
    except (ValueError, RecursionError) as error:
        raise ConfigError(f'{path} must be a JSON object with "train", "valid" and "test" lists: {error}') from None
    listings = {}
    for key in keys:
        if content.get(key):
            try:
                listings[key] = _listing_of(content[key])
            except ConfigError as error:
                raise ConfigError(f'{path}, "{key}": {error}') from None
    return listings


def _object_of(pairs: list[tuple[str, object]]) -> dict[str, object]:
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"it has the key {key!r} {count} times, and all but one would be lost")
    return dict(pairs)


def _listing_of(value: object) -> Listing:
    """A string of words, an array of words or of [weight, prefix] pairs, or an object of weights by prefix."""
    if isinstance(value, str):
        return Listing.parse(_words_of(value))
    if isinstance(value, dict):
        for prefix, weight in value.items():
            if not _is_weight(str(weight)):
                raise ConfigError(f"the weight of {prefix!r} must be a number, not {json.dumps(weight):.60}.")
        return Listing(list(value), [float(str(weight)) for weight in value.values()])
    if not isinstance(value, list):
        raise ConfigError(f"a list of corpora is a string, an array or an object, not {json.dumps(value)}.")
    if all(isinstance(item, list) and len(item) == 2 and _is_weight(str(item[0])) for item in value):
        value = [item for pair in value for item in pair]
    for item in value:
        if isinstance(item, bool) or not isinstance(item, str | int | float):
            raise ConfigError(f"{json.dumps(item):.60} is neither a weight nor a prefix.")
    return Listing.parse([str(item) for item in value])


def _words_of(text: str) -> list[str]:
    """The words of a list that may have been copied from a shell script."""
    words = []
    for number, line in enumerate(text.splitlines(), 1):
        for match in _WORD.finditer(line.rstrip().removesuffix("\\")):
            if quoted := match["double"] or match["single"]:
                words.append(quoted)
            elif (bare := match["bare"]) and bare != "\\":  # one that stood before a comment
                if bare.startswith(('"', "'")) and not _exists(bare):
                    raise ConfigError(f"line {number} has a quote that does not enclose a whole word: {bare:.100}")
                words.append(bare.replace("\\ ", " "))
    return words


def _separated(word: str) -> list[str]:
    """The words in one pair of quotes, if they begin with a weight and are not the name of a corpus."""
    parts = word.split()
    if len(parts) > 1 and _is_weight(parts[0]) and not _exists(word):
        return parts
    return [word]


def _exists(prefix: str) -> bool:
    return os.path.exists(normal_prefix(prefix) + ".idx")


def _is_weight(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True
