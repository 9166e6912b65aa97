"""Which files of a folder or a glob are not data, and why. A file that the user names is always read."""

import os
import re
from collections.abc import Callable, Iterable

from megatron_ext.preprocess.read.formats import is_lfs_pointer
from megatron_ext.preprocess.read.places import is_regular, open_input, size_of
from megatron_ext.preprocess.read.streams import COMPRESSED_ENDINGS, open_stream

LFS_POINTER = "Git LFS pointers, whose data `git lfs pull` fetches"

_REASONS = {
    "our own outputs": r"""
        _document\.(bin|idx|loss_mask|meta\.json)(\.partial)? | \.receipt\.json | \.skipped\.jsonl | \.lock
        | \.parts/(task-[^/]*|skipped\.jsonl) | \.logs/[^/]*\.(out|sbatch)
    """,
    "the log of a Delta table, whose files are all read, those of its earlier versions too": r"/_delta_log/.*",
    "unfinished copies": r"/_temporary/.* | \.(partial|incomplete|crdownload|tmp)",
    "notes about the data": r"""
        /(readme([._-][a-z]{2}([_-][a-z]{2})?)?
          | (licen[sc]es?|copying)([._-](mit|apache|bsd|cc|l?gpl|data|code)[^/.]*)?
          | notice | copyright | changelog | citation | contributing | code_of_conduct | requirements | robots
          | data(set)?_?card | (md5|sha\d*|check)sums?
        )(\.(txt|text|md|rst|cff))?
    """,
    "records of other tools": r"""
        /(dataset_(infos?|dict) | state | (dataset[_-])?metadata | manifest | croissant | datapackage | schema
          | (tokenizer_|generation_)?config | tokenizer | special_tokens_map | added_tokens | vocab)\.json
        | /(merges\.txt | _success | _(common_)?metadata | _(started|committed)_\d+)
        | /(_spark_metadata | _change_data | _symlink_format_manifest | __macosx | __pycache__)/.*
    """,
}
_PATTERNS = {reason: re.compile(f"({names})$", re.VERBOSE | re.IGNORECASE) for reason, names in _REASONS.items()}
_LONGEST_POINTER = 1024
_COMPARED_BYTES = 1 << 20


def reason_by_name(path: str) -> str | None:
    """What a file is, if its name shows that it is not data."""
    return next((reason for reason, pattern in _PATTERNS.items() if pattern.search("/" + path)), None)


def is_pointer(path: str) -> bool:
    """Whether Git LFS has left a pointer in the file's place."""
    if not is_regular(path) or size_of(path) > _LONGEST_POINTER:
        return False
    with open_input(path) as file:
        return is_lfs_pointer(file.read())


def copies(paths: Iterable[str], warn: Callable[[str], None]) -> list[str]:
    """The files that repeat another under a second compression, as a.jsonl.gz does a.jsonl.

    The first megabyte decides. The plain file is kept, since all workers can share it, unless it is the shorter.
    """
    namesakes: dict[str, list[str]] = {}
    for path in sorted(paths):
        stem, ending = os.path.splitext(path)
        namesakes.setdefault(stem if ending.lower() in COMPRESSED_ENDINGS else path, []).append(path)
    found = []
    for group in namesakes.values():
        if len(group) == 1:
            continue
        heads = {path: _head(path) for path in group}
        kept = max(group, key=lambda path: len(heads[path]))
        for path in group:
            if not heads[kept].startswith(heads[path]):
                warn(f"Reading both {kept} and {path}, as they differ. If they are versions of one file, remove one.")
            elif path != kept:
                found.append(path)
    return found


def _head(path: str) -> bytes:
    with open_stream(path, binary=True) as stream:
        return stream.text.read(_COMPARED_BYTES)
