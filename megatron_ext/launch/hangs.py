"""Which rank holds up a job. All the others time out too, and often first, so the order of failures does not tell."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# faulthandler prints the main thread last, and each thread's innermost frame first.
_INNERMOST = re.compile(rb'\(most recent call first\):\n +File "([^"\n]*)", line (\d+) in (.*)')
_WAITS_FOR_OTHERS = re.compile(
    r"torch/(distributed|cuda)/|megatron_ext/(parallel|step/metric_sums)\.py"
    r"|megatron/core/.*(p2p_communication|schedules|param_and_grad_buffer|clip_grads)\.py"
)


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
    places = {each.rank: place for each in ranks if not each.has_given_up and (place := _busy_at(each.output))}
    lagging = [each.rank for each in ranks if not each.has_given_up and _lags(each, ranks)]
    rank = next(iter([each for each in lagging if each in places] or lagging or places), None)
    if rank is None:
        return None
    if rank in places:
        return rank, f"it was stuck {places[rank]}"
    return rank, "it has begun fewer collectives than the ranks that wait for it"


def _busy_at(output: bytes) -> str | None:
    """Where the main thread was, unless that is a wait for other ranks."""
    frames = _INNERMOST.findall(output)
    if not frames:
        return None
    file, line, function = (each.decode(errors="replace") for each in frames[-1])
    return None if _WAITS_FOR_OTHERS.search(file) else f"in {function} ({file}, line {line})"


def _lags(one: Sighting, ranks: Sequence[Sighting]) -> bool:
    """It is behind another in some group, and ahead in none: a rank that waits for the culprit is both."""
    leads = [
        count - other.collectives[group]
        for other in ranks
        for group, count in one.collectives.items()
        if group in other.collectives
    ]
    return min(leads, default=0) < 0 and max(leads) == 0
