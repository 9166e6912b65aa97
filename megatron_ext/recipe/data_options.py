"""The recipe's options for what the model learns from: data, batch sizes and the length of the run."""

from dataclasses import dataclass
from typing import Annotated, Literal

from megatron_ext import limits
from megatron_ext.data.gpt import Shuffle
from megatron_ext.data.weights import RULES
from megatron_ext.options import (
    BatchSize,
    NonNegativeInt,
    Options,
    PositiveInt,
    Range,
    option,
)

_CORPORA = "[WEIGHT] PREFIX"


@dataclass(frozen=True, kw_only=True)
class DataOptions(Options):
    """Which corpora are read, and how they become samples."""

    data_path: tuple[str, ...] | None = option(
        None, "the corpora, each with a weight or all without; --split divides them", metavar=_CORPORA, one_of="corpora"
    )
    data_args_path: str | None = option(None, "a file with the words of --data-path", metavar="FILE", one_of="corpora")
    mock_data: bool = option(False, "train on a made-up corpus", one_of="corpora")
    split: str | None = option(None, "the shares of training, validation and test in each corpus (default: 969,30,1)")
    train_data_path: tuple[str, ...] | None = option(
        None, "the corpora for training, in place of --data-path and --split", metavar=_CORPORA, one_of="corpora"
    )
    valid_data_path: tuple[str, ...] | None = option(
        None, "the corpora for validation, with --train-data-path", metavar=_CORPORA
    )
    test_data_path: tuple[str, ...] | None = option(
        None, "the corpora for the test at the end, with --train-data-path", metavar=_CORPORA
    )
    per_split_data_args_path: str | None = option(
        None, 'a JSON file with "train", "valid" and "test" lists of corpora', metavar="FILE", one_of="corpora"
    )
    data_weights: str | None = option(None, f"ours: how to weigh corpora that have no weights: {RULES}", metavar="RULE")
    data_stage: tuple[tuple[str, ...], ...] = option(
        (), 'ours: another blend from a point on, as in "8B tokens" WEIGHT PREFIX ...; may be repeated', metavar="WORD"
    )
    data_order: Literal["instant", "megatron"] = option(
        "instant", "ours: our sample order, which needs no tables, or that of Megatron's own loop"
    )
    data_cache_path: str | None = option(
        None, "where --data-order megatron keeps its tables; our order has none", metavar="DIR"
    )
    shuffle: Shuffle = option("documents", "ours: shuffle documents and then samples, only samples, or nothing")
    seq_length: Annotated[int, Range(1, limits.SEQ_LENGTH)] | None = option(
        None, "the tokens in a sample; must be given"
    )
    seed: NonNegativeInt = option(1234, "decides the sample order, the initial weights and dropout")
    eod_token: NonNegativeInt | None = option(None, "ours: the end token of corpora without a sidecar", metavar="ID")
    reset_position_ids: bool = option(False, "start the positions anew with each document")
    reset_attention_mask: bool = option(False, "keep attention inside each document")
    eod_mask_loss: bool = option(False, "take no loss where the input is the end token")
    mmap_bin_files: bool = option(
        True, "read corpora with pread and not mmap, which suits some network file systems", flag="--no-mmap-bin-files"
    )


@dataclass(frozen=True, kw_only=True)
class BatchOptions(Options):
    """The global batch size over the run, and where the run ends."""

    global_batch_size: BatchSize | None = option(
        None, "the samples in a step, after any ramp (default: one microbatch on each data-parallel rank)"
    )
    rampup_batch_size: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] | None = option(
        None,
        "grow the batch from START by INCREMENT, to reach --global-batch-size after SAMPLES",
        metavar=("START", "INCREMENT", "SAMPLES"),
    )
    step_batch_size_schedule: tuple[str, ...] | None = option(
        None, "global batch sizes, each from a count of tokens on, as in 0:768 250B:1536", metavar="TOKENS:SIZE"
    )
    train_iters: PositiveInt | None = option(None, "the length of the run in steps", one_of="length")
    train_samples: PositiveInt | None = option(None, "the length of the run in samples", one_of="length")
    train_tokens: str | None = option(None, "ours: the length of the run in tokens, such as 10B", one_of="length")
    train_epochs: str | None = option(None, "ours: the length of the run in epochs, such as 1.5", one_of="length")

    @property
    def stages(self) -> str:
        """The words of --step-batch-size-schedule, whether or not the shell has split them."""
        return " ".join(self.step_batch_size_schedule or ())
