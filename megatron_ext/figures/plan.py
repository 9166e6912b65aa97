"""The picture of `plan --plot`: the batch size and the mixture, over tokens."""

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from megatron_ext.data.blend import Blend
from megatron_ext.figures.panels import label, panels
from megatron_ext.plan import Plan
from megatron_ext.units import abbreviate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NAMED_SOURCES = 9


def draw_plan(plan: Plan, path: str) -> None:
    with panels(path, ["global batch size", "share of the mixture"], "tokens") as (sizes, mixture):
        _draw_batch_sizes(plan, sizes)
        _draw_mixture(plan, mixture)


def _draw_batch_sizes(plan: Plan, panel: "Axes") -> None:
    stages = list(plan.batch.stages_from(0, plan.samples))
    edges = [*(plan.tokens_after(stage.consumed) for stage in stages), plan.tokens]
    panel.stairs([stage.size for stage in stages], edges, baseline=None, linewidth=2)
    panel.set_ylim(bottom=0)


def _draw_mixture(plan: Plan, panel: "Axes") -> None:
    starts = [0]
    if isinstance(plan.data, Blend):
        starts = [start for start, _ in plan.data.stages if start < plan.samples]
    edges = [*starts, plan.samples]
    bottom = np.zeros(len(starts))
    for name, shares in _shares(plan, edges).items():
        top = bottom + shares
        panel.stairs(top, [plan.tokens_after(edge) for edge in edges], baseline=bottom, fill=True, label=label(name))
        bottom = top
    panel.xaxis.set_major_formatter(lambda tokens, _: abbreviate(tokens))


def _shares(plan: Plan, edges: list[int]) -> dict[str, NDArray[np.float64]]:
    """For the largest sources, and for the rest together, the share in each stage."""
    names = list(plan.data.counts(0))
    counts = np.array([list(plan.data.counts(edge).values()) for edge in edges])  # [edge, source]
    shares = np.diff(counts, axis=0) / np.diff(edges)[:, None]
    by_size = np.argsort(-counts[-1], kind="stable")
    bands = {names[source]: shares[:, source] for source in by_size[:_NAMED_SOURCES]}
    if len(others := by_size[_NAMED_SOURCES:]):
        bands[f"{len(others)} others"] = shares[:, others].sum(1)
    return bands
