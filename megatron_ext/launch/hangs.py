"""Which rank holds up a job. All the others time out too, and often first, so the order of failures does not tell."""

import linecache
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# faulthandler prints the main thread last, and each thread's innermost frame first.
_INNERMOST = re.compile(rb'\(most recent call first\):\n +File "([^"\n]*)", line (\d+) in (.*)')
# NCCL's calls return at once. A rank waits for its peers where it next needs the device: at a read, or at any launch
# once the device's queue is full. So all code that works on tensors may be waiting.
_WORKS_ON_TENSORS = re.compile(
    r"/torch/(?!utils/data/|_dynamo/|_inductor/codecache|serialization)|/torchinductor_|/(transformer_engine|triton|apex)/"
    r"|/megatron/(?!core/datasets/)|/megatron_ext/(parallel\.py|step/|kernels/|train/stepper|loading/(buffers|batches))"
    r"|/megatron_ext/mcore/(model|optim|schedule|runtime)/"
)
_READS_THE_DEVICE = re.compile(r"\.(item|tolist|cpu|numpy|synchronize)\(|\b(float|int|bool)\(")


class Sighting(NamedTuple):
    """What the launcher knows of one rank at a hang.

    Attributes:
        rank: Its number.
        is_stopped: A signal has stopped its process.
        has_given_up: It has raised a time-out, or lost its connection, and so was waiting for another.
        output: The end of its standard error, with any stacks that it has printed.
        collectives: How many it has begun, by process group.
    """

    rank: int
    is_stopped: bool
    has_given_up: bool
    output: bytes
    collectives: Mapping[str, int]


def culprit(ranks: Sequence[Sighting]) -> tuple[int, str] | None:
    """The rank among a node's that is behind, and what shows it. None if they all wait for another node."""
    for each in ranks:
        if each.is_stopped:
            return each.rank, "its process was stopped by a signal"
    suspects = [each for each in ranks if not each.has_given_up]
    places = {each.rank: place for each in suspects if (place := _place_in(each.output))}
    busy = [rank for rank, place in places.items() if not place.may_wait_for_others()]
    lagging = [each.rank for each in suspects if _lags(each, ranks)]
    rank = next(iter([each for each in lagging if each in busy] or lagging or busy), None)
    if rank is None:
        return None
    if rank in busy:
        return rank, f"it was stuck {places[rank]}"
    where = f", and was {places[rank]}" if rank in places else ""
    return rank, f"it has begun fewer collectives than the ranks that wait for it{where}"


class _Place(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        return f"in {self.function} ({self.file}, line {self.line})"

    def may_wait_for_others(self) -> bool:
        source = linecache.getline(self.file, self.line)  # a user's own script shows it only there
        return bool(_WORKS_ON_TENSORS.search(f"/{self.file}") or _READS_THE_DEVICE.search(source))


def _place_in(output: bytes) -> _Place | None:
    """Where the main thread was."""
    frames = _INNERMOST.findall(output)
    if not frames:
        return None
    file, line, function = (each.decode(errors="replace") for each in frames[-1])
    return _Place(file, int(line), function)


def _lags(one: Sighting, ranks: Sequence[Sighting]) -> bool:
    """It is behind another in some group, and ahead in none: a rank that waits for the culprit is both."""
    leads = [
        count - other.collectives[group]
        for other in ranks
        for group, count in one.collectives.items()
        if group in other.collectives
    ]
    return min(leads, default=0) < 0 and max(leads) == 0
