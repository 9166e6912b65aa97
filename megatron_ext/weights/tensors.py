"""Which rows of a checkpoint's tensors make up each tensor of a Hugging Face model."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple, cast

from megatron_ext.runfolder.architecture import Architecture
from megatron_ext.weights.families import Family, Module

ZEROS = "zeros"
"""In place of a key: the tensor has no counterpart in Megatron's model, and is all zeros."""


class Run(NamedTuple):
    """Consecutive rows: where they begin in Megatron's matrix, and how many they are."""

    start: int
    rows: int


@dataclass(frozen=True)
class Tensor:
    """One tensor of the Hugging Face model.

    Attributes:
        name: Its name there.
        key: The name of the checkpoint's tensor that holds it, or `ZEROS`.
        index: Its layer and its expert, as far as it has them. These are the first axes of that tensor.
        runs: Its rows, in its own order.
        row_shape: That of one row. A vector's is empty.
        transposed: Whether the files have the rows as columns.
    """

    name: str
    key: str
    index: tuple[int, ...]
    runs: tuple[Run, ...]
    row_shape: tuple[int, ...]
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """As the files have it."""
        shape = (sum(run.rows for run in self.runs), *self.row_shape)
        return shape[::-1] if self.transposed else shape


def tensors_of(family: Family, model: Architecture) -> list[Tensor]:
    """All of them, layer by layer."""
    tensors = []
    for pattern, module in family.modules.items():
        if module.prefix == "output_layer." and model.share_embeddings_and_output_weights:
            continue
        counts = {"layer": model.num_layers, "expert": model.num_moe_experts}
        axes = {name: range(count or 0) for name, count in counts.items() if f"{{{name}}}" in pattern}
        runs = tuple(_runs(module, model))
        for index in product(*axes.values()):
            name = pattern.format(**dict(zip(axes, index, strict=True)))
            row_shape = _row_shape(module, model)
            transposed = family.transposed and bool(index) and bool(row_shape)
            tensors.append(Tensor(f"{name}.weight", f"{module.prefix}weight", index, runs, row_shape, transposed))
            if _has_bias(module, model):
                tensors.append(Tensor(f"{name}.bias", f"{module.prefix}bias", index, runs, (), False))
            elif module.kind == "projection" and family.has_spare_bias and model.add_qkv_bias:
                tensors.append(Tensor(f"{name}.bias", ZEROS, index, runs, (), False))
    return sorted(tensors, key=lambda tensor: tensor.index)


def _size(value: object) -> int:
    """Every model that a family describes has its sizes."""
    return cast(int, value)


def _mlp_width(model: Architecture) -> int:
    return _size(model.moe_ffn_hidden_size if model.num_moe_experts else model.ffn_hidden_size)


def _runs(module: Module, model: Architecture) -> Iterator[Run]:
    if module.kind == "qkv":
        for part in module.rows.split(", "):
            yield from _attention_runs(part, model)
        return
    rows = {
        "vocabulary": model.unpadded_vocab_size,
        "positions": model.max_position_embeddings,
        "head norm": model.kv_channels,
        "mlp in": _mlp_width(model),
        "router": model.num_moe_experts,
    }
    count = _size(rows.get(module.kind, model.hidden_size))
    yield Run(count if module.rows == "up" else 0, count)  # all rows of the gate come first


def _attention_runs(part: str, model: Architecture) -> Iterator[Run]:
    """Megatron goes group by group: its query heads, then its key head, then its value head."""
    head = _size(model.kv_channels)
    groups = _size(model.num_query_groups)
    queries = _size(model.num_attention_heads) // groups * head
    in_group = {"query": Run(0, queries), "key": Run(queries, head), "value": Run(queries + head, head)}[part]
    for group in range(groups):
        yield Run(group * (queries + 2 * head) + in_group.start, in_group.rows)


def _row_shape(module: Module, model: Architecture) -> tuple[int, ...]:
    if module.kind in ("norm", "head norm"):
        return ()
    if module.kind == "projection":
        return (_size(model.num_attention_heads) * _size(model.kv_channels),)
    if module.kind == "mlp out":
        return (_mlp_width(model),)
    return (_size(model.hidden_size),)


def _has_bias(module: Module, model: Architecture) -> bool:
    if module.kind in ("norm", "head norm"):
        return model.normalization == "LayerNorm"
    if module.kind == "qkv":
        return bool(model.add_bias_linear or model.add_qkv_bias)
    return module.kind in ("projection", "mlp in", "mlp out") and bool(model.add_bias_linear)
