"""Panels above one another, over a common axis."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from megatron_ext.errors import ConfigError
from megatron_ext.files import local_path, naming

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@contextmanager
def panels(path: str, titles: Sequence[str], axis: str) -> Iterator[list["Axes"]]:
    """A panel for each title. The picture is saved to `path` when the block ends."""
    file = local_path(path, "the picture")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ConfigError("drawing needs the matplotlib package: pip install matplotlib") from None
    figure = Figure(figsize=(10, 2.3 * len(titles) + 0.5), layout="constrained")
    axes = list(figure.subplots(len(titles), sharex=True))
    yield axes
    for panel, title in zip(axes, titles, strict=True):
        panel.set_ylabel(title)
        panel.grid(alpha=0.3)
        _add_legend(panel)
    axes[-1].set_xlabel(axis)
    try:
        with naming(file):
            figure.savefig(file, dpi=110)
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


def label(name: str) -> str:
    """A legend's entry. matplotlib would leave out a name that begins with an underscore."""
    return f" {name}"


def _add_legend(panel: "Axes") -> None:
    handles, _ = panel.get_legend_handles_labels()
    if handles:
        for text in panel.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False).get_texts():
            text.set_parse_math(False)  # a name may have dollar signs
