"""The picture of `rehearse --plot`: the memory of the fullest stage over a step and a save."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from megatron_ext.figures.panels import label, panels
from megatron_ext.units import GIB


def draw_memory(path: str, parts: Sequence[str], histories: Sequence[NDArray[np.int64]], room: int) -> None:
    """`histories` has, for each stage, a row for each moment and a column for each of the `parts`."""
    fullest = max(range(len(histories)), key=lambda stage: int(histories[stage].sum(1).max()))
    with panels(path, [f"GiB on stage {fullest}", "GiB on each stage"], "share of a step's allocations") as (one, each):
        one.stackplot(_moments(histories[fullest]), histories[fullest].T / GIB, labels=list(map(label, parts)))
        for stage, history in enumerate(histories):
            is_named = stage in (0, fullest, len(histories) - 1)
            each.plot(_moments(history), history.sum(1) / GIB, linewidth=1, label=f"stage {stage}" * is_named)
        for panel in (one, each):
            panel.axhline(room / GIB, color="black", linestyle="--", label="card less margin")
            panel.set_ylim(bottom=0)


def _moments(history: NDArray[np.int64]) -> NDArray[np.float64]:
    return np.linspace(0, 1, len(history), dtype=np.float64)
