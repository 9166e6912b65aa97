"""Datasets from Megatron's ways of listing corpora: one list with a split, or a list for each split."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from megatron_ext.corpus.reader import Corpus, normal_prefix, parse_split
from megatron_ext.data.blend import Blend, Weights
from megatron_ext.data.gpt import GPTDataset
from megatron_ext.data.permutation import derive
from megatron_ext.data.weights import by_rule
from megatron_ext.errors import ConfigError
from megatron_ext.files import StrPath

DEFAULT_SPLIT = "969,30,1"
_KEYS = ("train", "valid", "test")


class Listing(NamedTuple):
    prefixes: list[str]
    weights: list[float] | None

    @classmethod
    def parse(cls, words: Sequence[str]) -> "Listing":
        """Megatron's "weight prefix weight prefix", or prefixes alone."""
        if len(words) == 1 and not _exists(words[0]) and _is_weight(words[0].partition(" ")[0]):
            words = words[0].split()  # the whole list in one pair of quotes
        if words and len(words) % 2 == 0 and all(map(_is_weight, words[::2])):
            return cls(list(words[1::2]), [float(word) for word in words[::2]])
        if not words or any(_is_weight(word) and not _exists(word) for word in words):
            raise ConfigError(
                f"a data path is PREFIX ... or WEIGHT PREFIX WEIGHT PREFIX ...; got {' '.join(words)!r:.200}."
            )
        return cls(list(words), None)

    def entries(self) -> list[tuple[str, int]]:
        """Each path, and how often it came before in the list."""
        seen: Counter[str] = Counter()
        keys = []
        for path in map(normal_prefix, self.prefixes):
            keys.append((path, seen[path]))
            seen[path] += 1
        return keys


def _exists(prefix: str) -> bool:
    return os.path.exists(normal_prefix(prefix) + ".idx")


def _is_weight(word: str) -> bool:
    try:
        float(word)
    except ValueError:
        return False
    return True


def _read_text(path: StrPath) -> str:
    """A small file of settings, as any editor saves it."""
    try:
        raw = Path(path).read_bytes()
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


def _per_split_file(path: StrPath) -> list[list[str] | None]:
    try:
        lists = json.loads(_read_text(path))
        if unknown := lists.keys() - set(_KEYS):
            raise ValueError(f"it has the key {min(unknown)!r}")
        given = (lists.get(key) for key in _KEYS)
        return [each.split() if isinstance(each, str) else each and [str(word) for word in each] for each in given]
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise ConfigError(f'{path} must be a JSON object with "train", "valid" and "test" lists: {error}') from None


@dataclass
class DataLists:
    """`split` is None where each split has a list of its own."""

    listings: list[Listing | None]  # train, validation, test
    split: str | None
    split_is_default: bool = False
    mode: str = "mmap"
    _opened: dict[str, Corpus] = field(default_factory=dict)

    @classmethod
    def from_flags(cls, args: Any) -> "DataLists":
        """From a namespace with Megatron's data flags, be it ours or Megatron's own."""
        separate = [getattr(args, f"{key}_data_path") for key in _KEYS]
        ways = {"--data-path": args.data_path, "--data-args-path": args.data_args_path}
        first = next((key for key, paths in zip(_KEYS, separate, strict=True) if paths), "train")
        ways |= {f"--{first}-data-path": any(separate), "--per-split-data-args-path": args.per_split_data_args_path}
        if len(given := [name for name, value in ways.items() if value]) != 1:
            raise ConfigError(f"give exactly one of {', '.join(ways)}; got {' and '.join(given) or 'none'}.")
        mode = "mmap" if args.mmap_bin_files else "pread"
        if args.data_path or args.data_args_path:
            words = args.data_path or re.sub(r"(?<!\S)#[^\r\n]*", "", _read_text(args.data_args_path)).split()
            return cls([Listing.parse(words)] * 3, args.split or DEFAULT_SPLIT, not args.split, mode)
        if args.per_split_data_args_path:
            separate = _per_split_file(args.per_split_data_args_path)
        if args.split or not separate[0]:
            raise ConfigError("with a list for each split, the training list is needed, and --split has no meaning.")
        return cls([Listing.parse(words) if words else None for words in separate], None, mode=mode)

    def _corpus(self, path: str, part: int) -> Corpus | None:
        if path not in self._opened:
            self._opened[path] = Corpus(path, mode=self.mode)
        corpus = self._opened[path]
        if self.split is None:
            return corpus
        if not self.split_is_default:
            return corpus.split(self.split)[part]
        documents = corpus.select(*corpus.split_edges(self.split)[part : part + 2])
        return documents if not part or documents.num_tokens > 1 else None  # the user did not ask for these shares

    def datasets(
        self, part: int, make: Callable[..., GPTDataset], later: Sequence[Listing] = ()
    ) -> dict[tuple[str, int], GPTDataset]:
        listing = self.listings[part]
        if listing is None or (self.split is not None and not parse_split(self.split)[part]):
            return {}
        keys = dict.fromkeys(key for each in (listing, *later) for key in each.entries())
        corpora = {key: self._corpus(key[0], part) for key in keys}
        datasets = {key: make(each, pad_if_short=part > 0) for key, each in corpora.items() if each is not None}
        for (_, repeat), dataset in datasets.items():  # a corpus that is listed twice must not run in step with itself
            dataset.seed = derive(dataset.seed, repeat) >> 12 if repeat else dataset.seed
        return datasets

    def blend(
        self,
        part: int,
        make: Callable[..., GPTDataset],
        rule: str = "tokens",
        stages: Sequence[tuple[str, Listing]] = (),
    ) -> Blend | None:
        """Split number `part`, or None if it has no data. Lists without weights are weighed by `rule`."""
        listing = self.listings[part]
        datasets = self.datasets(part, make, [each for _, each in stages])
        if not listing or not datasets:
            return None
        names = source_names(list(datasets))

        def weights(each: Listing) -> Weights:
            present = {names[key]: number for number, key in enumerate(each.entries()) if key in datasets}
            if each.weights:
                return {name: each.weights[number] for name, number in present.items()}
            return by_rule(rule, {names[key]: datasets[key].corpus for key in each.entries() if key in datasets})

        staged = [("0 samples", listing), *stages]
        if len(dict(staged)) < len(staged):
            raise ConfigError(f"two data stages start at the same point: {[at for at, _ in staged]}.")
        return Blend({names[key]: data for key, data in datasets.items()}, {at: weights(each) for at, each in staged})


def source_names(keys: list[tuple[str, int]]) -> dict[tuple[str, int], str]:
    """The file name of each prefix; where those clash, the path; for a repeat, a number too."""
    uses = Counter(os.path.basename(path) for path, repeat in keys if not repeat)
    return {
        (path, repeat): (name if uses[name := os.path.basename(path)] == 1 else path)
        + (f"#{repeat + 1}" if repeat else "")
        for path, repeat in keys
    }
