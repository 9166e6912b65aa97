"""From a run folder's description back to its datasets."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from megatron_ext.corpus.reader import Corpus
from megatron_ext.data.blend import Blend
from megatron_ext.data.gpt import GPTDataset
from megatron_ext.data.masks import Masks
from megatron_ext.data.permutation import ORDER_VERSION
from megatron_ext.data.source import Source
from megatron_ext.errors import ResumeError
from megatron_ext.runfolder.history import Description, data_difference


def mask_options(description: Description) -> dict[str, Any]:
    return {field.name: description[field.name] for field in fields(Masks)}


def rebuild(description: Description, moved: Callable[[str], str]) -> Source:
    """A GPTDataset or a Blend. `moved` gives each corpus's path today."""
    if description["order_version"] != ORDER_VERSION:
        raise ResumeError(f"the run has sample order version {description['order_version']}. Upgrade megatron_ext.")
    if description["kind"] == "gpt":
        return _dataset(description, moved)
    sources = {each["name"]: _dataset(each, moved) for each in description["sources"]}
    return Blend(
        sources, {f"{at} samples": dict(zip(sources, weights, strict=True)) for at, weights in description["stages"]}
    )


def _dataset(description: Description, moved: Callable[[str], str]) -> GPTDataset:
    corpus = Corpus(moved(description["corpus"]["path"])).select(*description["corpus"]["documents"])
    settings = {name: description[name] for name in ("seq_length", "seed", "shuffle")}
    return GPTDataset(corpus, pad_if_short=True, **settings, **mask_options(description))


def check_unchanged(description: Description, data: Source) -> None:
    if difference := data_difference(description, data.describe(), 2**63):
        raise ResumeError(f"the run's data is no longer what it was: {difference}.")
