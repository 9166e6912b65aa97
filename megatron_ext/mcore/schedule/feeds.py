"""The user's microbatches as Megatron's schedules want them, and what a scheduler reads from one."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from megatron_ext.errors import ConfigError


class Feed:
    """One chunk's microbatches, remembering the latest."""

    def __init__(self, source: Iterator[Any]) -> None:
        self.source = source
        self.latest: Any = None

    def __iter__(self) -> "Feed":
        return self

    def __next__(self) -> Any:
        self.latest = next(self.source)
        return self.latest


def for_chunks(data: Any, chunks: int, process: Callable[[Any], Any] | None) -> list[Iterator[Any] | None]:
    """An iterator for each chunk, from one for all, or from Megatron's list of one each."""
    if data is None:
        return [None] * chunks
    if hasattr(data, "__next__"):
        sources = [data]
    elif isinstance(data, list | tuple):
        sources = list(data) if all(each is None or hasattr(each, "__next__") for each in data) else [iter(data)]
    else:
        raise ConfigError(f"a {type(data).__name__} would start anew at every step. Pass one iter() of it to all.")
    if len(sources) == 1 and sources[0] is not None:
        return list(itertools.tee(_processed(sources[0], process), chunks))
    return [None if source is None else _processed(source, process) for source in sources]


def _processed(source: Iterator[Any], process: Callable[[Any], Any] | None) -> Iterator[Any]:
    while True:  # Megatron's rerun wrapper has __next__ and no __iter__
        try:
            batch = next(source)
        except StopIteration:
            raise ConfigError("the data iterator ran out in the middle of a step.") from None
        no_data = isinstance(batch, dict) and not batch
        yield batch if process is None or no_data else process(batch)


def label_of(batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return batch.get("labels")
    return batch[-1] if isinstance(batch, tuple | list) else None


def tokens_in(batch: Any, unknown: Any) -> Any:
    """A microbatch's unmasked tokens, as far as Megatron's keys tell."""
    if isinstance(batch, Mapping) and batch.get("loss_mask") is not None:
        return batch["loss_mask"].sum()
    return batch["labels"].numel() if isinstance(batch, Mapping) and batch.get("labels") is not None else unknown
