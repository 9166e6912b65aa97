"""Megatron's options for what a sample holds beside its tokens."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from megatron_ext.corpus.reader import Corpus
from megatron_ext.errors import ConfigError, whole


@dataclass(frozen=True)
class Masks:
    reset_position_ids: bool = False
    reset_attention_mask: bool = False
    eod_mask_loss: bool = False
    create_attention_mask: bool = False
    eod_token: int | None = None

    @classmethod
    def checked(cls, corpus: Corpus, eod_token: int | None, **options: bool) -> "Masks":
        """Keep the end token only where an option uses it, so that it does not set equal datasets apart."""
        masks = cls(**options, eod_token=None)
        eod_token = corpus.eod_token if eod_token is None else whole("eod_token", eod_token, 0)
        if (eod_token or 0) > np.iinfo(corpus.dtype).max:
            raise ConfigError(f"{corpus.prefix} stores {corpus.dtype}, so it cannot hold the end token {eod_token}.")
        if masks.eod_mask_loss and eod_token is None:
            raise ConfigError(
                "eod_mask_loss needs the end token, and the corpus has no sidecar that records it. "
                "Pass eod_token (--eod-token)."
            )
        return cls(**options, eod_token=eod_token) if masks.eod_mask_loss or masks.need_boundaries else masks

    @property
    def need_boundaries(self) -> bool:
        return self.reset_position_ids or self.reset_attention_mask

    def sample(self, row: NDArray[Any], starts: NDArray[np.bool_] | None, length: int) -> dict[str, NDArray[Any]]:
        """Megatron's dict for one row, whose first `length` labels are real and whose documents begin at `starts`."""
        tokens, labels = row[:-1].astype(np.int64), row[1:].astype(np.int64)
        columns = np.arange(len(tokens))
        loss_mask = columns < length
        if self.eod_mask_loss:
            loss_mask &= tokens != self.eod_token
        sample: dict[str, NDArray[Any]] = {
            "tokens": tokens,
            "labels": labels,
            "loss_mask": loss_mask.astype(np.float32),
            "position_ids": columns,
        }
        first = np.zeros_like(columns)  # for each token, where its document begins
        if starts is not None:
            cuts = starts.copy()
            if self.eod_token is not None:
                cuts[1:] |= tokens[:-1] == self.eod_token
            first = np.maximum.accumulate(columns * cuts)
            if self.reset_attention_mask:
                sample["cu_seqlens"] = cu_seqlens(starts[None], len(tokens) + 1)[0]
        if self.reset_position_ids:
            sample["position_ids"] = columns - first
        if self.create_attention_mask:
            earliest = first[:, None] if self.reset_attention_mask else 0
            sample["attention_mask"] = ((columns > columns[:, None]) | (columns < earliest))[None]
        return sample


def cu_seqlens(starts: NDArray[np.bool_], width: int | None = None) -> NDArray[np.int32]:
    """For each row: 0, the end of each document, then the row's length repeated up to `width` entries."""
    rows, columns = np.nonzero(starts)
    counts = np.bincount(rows, minlength=len(starts))
    result = np.full((len(starts), width or counts.max() + 1), starts.shape[1], np.int32)
    result[rows, np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]] = columns
    return result
