"""What a sample holds beside its tokens: the loss mask, positions, `cu_seqlens` and the dense attention mask.

All of them are computed here. Datasets do so with NumPy. Loaders run the same code with torch, on the device.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, Self, TypeAlias, TypeVar, get_args

import numpy as np
from numpy.typing import NDArray

from megatron_ext.corpus.reader import Corpus
from megatron_ext.errors import ConfigError, one_of, whole

if TYPE_CHECKING:
    import torch

Array = TypeVar("Array", NDArray[Any], "torch.Tensor")
Packing: TypeAlias = Literal["stream", "best-fit", "truncate"]


@dataclass(frozen=True)
class Masks:
    """Megatron's options for what a sample holds.

    Attributes:
        reset_position_ids: Positions restart with each document, and after each EOS token.
        reset_attention_mask: No token attends to another document. Samples get `cu_seqlens`.
        eod_mask_loss: There is no loss where the input is an EOS token.
        create_attention_mask: Samples get Megatron's dense `attention_mask`.
        eod_token: The token that ends a document. None if it is unknown, or if no option uses it.
        packing: Unless it is "stream", documents are apart in every way, and only the index says where they end.
    """

    reset_position_ids: bool = False
    reset_attention_mask: bool = False
    eod_mask_loss: bool = False
    create_attention_mask: bool = False
    eod_token: int | None = None
    packing: Packing = "stream"

    @property
    def whole_documents(self) -> bool:
        return self.packing != "stream"

    @property
    def need_boundaries(self) -> bool:
        """Whether samples must be read together with the places where their documents begin."""
        return self.reset_position_ids or self.reset_attention_mask

    def for_corpus(self, corpus: Corpus) -> Self:
        """These options with their EOS token checked against `corpus`, or taken from its sidecar."""
        eod_token = corpus.eod_token
        if self.eod_token is not None:
            eod_token = whole("eod_token", self.eod_token, 0)
        if eod_token is not None and eod_token > np.iinfo(corpus.dtype).max:
            raise ConfigError(f"{corpus.prefix} stores {corpus.dtype}, so it cannot hold the EOS token {eod_token}.")
        if self.eod_mask_loss and eod_token is None:
            raise ConfigError(
                "eod_mask_loss needs the EOS token, and the corpus has no sidecar that records it. "
                "Pass eod_token (--eod-token)."
            )
        if one_of("packing", self.packing, get_args(Packing)) != "stream":
            eod_token = eod_token if self.eod_mask_loss else None
            return replace(self, reset_position_ids=True, reset_attention_mask=True, eod_token=eod_token)
        if not self.eod_mask_loss and not self.need_boundaries:
            eod_token = None  # nothing uses it, so it must not set equal datasets apart
        return replace(self, eod_token=eod_token)


class ArrayOperations(Protocol[Array]):
    """The operations that NumPy and torch spell differently. Arithmetic and indexing are the same in both."""

    def arange(self, stop: int) -> Array:
        """The int64 numbers from 0 to `stop` - 1."""

    def to_int64(self, array: Array) -> Array:
        """A contiguous int64 copy."""

    def to_float32(self, array: Array) -> Array:
        """The same numbers as float32."""

    def clip_to_unit(self, array: Array) -> Array:
        """Clip to the range from 0 to 1, in place."""

    def running_maximum(self, array: Array) -> Array:
        """The largest entry so far, along each row."""

    def repeat(self, array: Array, count: int) -> Array:
        """`count` copies, along a new first axis."""


class NumPyOperations:
    """`ArrayOperations` on the host."""

    def arange(self, stop: int) -> NDArray[np.int64]:
        return np.arange(stop, dtype=np.int64)

    def to_int64(self, array: NDArray[Any]) -> NDArray[np.int64]:
        return array.astype(np.int64, order="C")

    def to_float32(self, array: NDArray[Any]) -> NDArray[np.float32]:
        return array.astype(np.float32)

    def clip_to_unit(self, array: NDArray[Any]) -> NDArray[Any]:
        array.clip(0, 1, out=array)
        return array

    def running_maximum(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.maximum.accumulate(array, axis=1)

    def repeat(self, array: NDArray[Any], count: int) -> NDArray[Any]:
        return np.repeat(array[None], count, axis=0)


class BatchBuilder(Generic[Array]):
    """Turns rows of `seq_length` + 1 tokens into Megatron's batch dict."""

    def __init__(self, masks: Masks, seq_length: int, operations: ArrayOperations[Array]) -> None:
        self._masks = masks
        self._operations: ArrayOperations[Array] = operations
        self._columns: Array = operations.arange(seq_length)
        self._float_columns: Array = operations.to_float32(self._columns)

    def build(
        self, rows: Array, label_counts: Array, document_starts: Array | None, counted: Array | None = None
    ) -> dict[str, Array]:
        """Everything but `cu_seqlens`, which stays on the host and has a function of its own.

        Args:
            rows: [n, seq_length + 1] tokens, of any integer type.
            label_counts: [n] labels of each row that are not padding.
            document_starts: [n, seq_length], true where a document begins. None unless the masks need boundaries.
            counted: [n, seq_length], 1 where a label counts and else 0. None if all do.

        Returns:
            `tokens`, `labels`, `loss_mask` and `position_ids`, each [n, seq_length]. If the masks ask for it,
            also `attention_mask`, [n, 1, seq_length, seq_length]. With whole documents, also `padding_mask`,
            which is true for the padding.
        """
        tokens = self._operations.to_int64(rows[:, :-1])
        first_columns = None
        if document_starts is not None:
            first_columns = self._first_columns(tokens, document_starts)
        batch = {
            "tokens": tokens,
            "labels": self._operations.to_int64(rows[:, 1:]),
            "loss_mask": self._loss_mask(tokens, label_counts),
            "position_ids": self._position_ids(len(tokens), first_columns),
        }
        if counted is not None:
            batch["loss_mask"] *= counted
        if self._masks.whole_documents:
            batch["padding_mask"] = self._columns > label_counts[:, None]
        if self._masks.create_attention_mask:
            batch["attention_mask"] = self._attention_mask(len(tokens), first_columns)
        return batch

    def _first_columns(self, tokens: Array, document_starts: Array) -> Array:
        """For each token, the column at which its document begins. As in Megatron, an EOS token ends one too."""
        begins = document_starts[:, 1:]
        if self._masks.eod_token is not None and not self._masks.whole_documents:
            begins = begins | (tokens[:, :-1] == self._masks.eod_token)
        columns = self._operations.repeat(self._columns, len(tokens))
        columns[:, 1:] *= begins
        return self._operations.running_maximum(columns)

    def _loss_mask(self, tokens: Array, label_counts: Array) -> Array:
        # This is `column < label_count`. Staying with floats saves a slow conversion from bools.
        labels_left = self._operations.to_float32(label_counts)[:, None] - self._float_columns
        loss_mask = self._operations.clip_to_unit(labels_left)
        if self._masks.eod_mask_loss:
            loss_mask *= tokens != self._masks.eod_token
        return loss_mask

    def _position_ids(self, count: int, first_columns: Array | None) -> Array:
        if first_columns is not None and self._masks.reset_position_ids:
            position_ids: Array = self._columns - first_columns
            return position_ids
        return self._operations.repeat(self._columns, count)

    def _attention_mask(self, count: int, first_columns: Array | None) -> Array:
        """True where the query of a row must not see the key of a column."""
        in_the_future = self._columns > self._columns[:, None]
        if first_columns is not None and self._masks.reset_attention_mask:
            hidden: Array = in_the_future | (self._columns < first_columns[:, :, None])
        else:
            hidden = self._operations.repeat(in_the_future, count)
        return hidden[:, None]


def cu_seqlens(document_starts: NDArray[np.bool_], width: int | None = None) -> NDArray[np.int32]:
    """For each row: 0, the end of each document, then the row's length repeated up to `width` entries.

    Without a `width`, the result is just wide enough for the row with the most documents.
    """
    row_count, seq_length = document_starts.shape
    rows, columns = np.nonzero(document_starts)
    documents_per_row = np.bincount(rows, minlength=row_count)
    if width is None:
        width = int(documents_per_row.max()) + 1
    documents_before_row = np.cumsum(documents_per_row) - documents_per_row
    result = np.full((row_count, width), seq_length, np.int32)
    result[rows, np.arange(len(rows)) - documents_before_row[rows]] = columns
    return result
