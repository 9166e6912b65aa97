"""Where a job reads and writes, for the mounts of its container."""

from contextlib import suppress
from pathlib import Path

from megatron_ext.buckets.urls import is_url
from megatron_ext.data.lists import DataLists
from megatron_ext.errors import ConfigError
from megatron_ext.job.options import PretrainOptions
from megatron_ext.job.plan import data_paths
from megatron_ext.launch.mounts import JobPaths, paths_among
from megatron_ext.options import to_words


def paths_of(options: PretrainOptions) -> JobPaths:
    """Those in the flags, in the configuration file, and in the lists of corpora."""
    named = paths_among(to_words(options))
    listed: list[Path] = []
    with suppress(ConfigError):  # a list may be in the image only
        for listing in DataLists.from_paths(data_paths(options.data)).listings.values():
            listed += [Path(prefix) for prefix in listing.prefixes if not is_url(prefix)]
    return JobPaths([*named.read, *listed], named.written)
