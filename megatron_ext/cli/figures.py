"""Pictures for `plan --plot` and `report`: panels above one another, over a common axis."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from megatron_ext.errors import ConfigError


@contextmanager
def panels(path: str, titles: list[str], axis: str) -> Iterator[list[Any]]:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ConfigError("drawing needs the matplotlib package: pip install matplotlib") from None
    figure = Figure(figsize=(10, 2.3 * len(titles) + 0.5), layout="constrained")
    axes = list(figure.subplots(len(titles), sharex=True))
    yield axes
    for each, title in zip(axes, titles, strict=True):
        each.set_ylabel(title)
        each.grid(alpha=0.3)
        if each.get_legend_handles_labels()[0]:
            for text in each.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False).get_texts():
                text.set_parse_math(False)  # a name may have dollar signs
    axes[-1].set_xlabel(axis)
    try:
        figure.savefig(path, dpi=110)
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
