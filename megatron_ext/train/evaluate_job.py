"""`evaluate` on one rank: build the model that the options name, and run it over their corpora."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from megatron_ext.corpus.reader import Corpus
from megatron_ext.data.gpt import GPTDataset, default_packing
from megatron_ext.data.lists import DataLists, DataPaths
from megatron_ext.data.masks import Masks, Packing
from megatron_ext.errors import ConfigError
from megatron_ext.job.evaluation_options import PRETRAINED_SEQ_LENGTH, EvaluateOptions
from megatron_ext.layout import Layout
from megatron_ext.mcore.model.chunks import Chunk
from megatron_ext.mcore.runtime.groups import initialize
from megatron_ext.train import models
from megatron_ext.train.evaluation import evaluate
from megatron_ext.train.results import Evaluation
from megatron_ext.weights.pretrained import Pretrained, check_tokenizer
from megatron_ext.weights.saved import SavedModel, find_checkpoints


def evaluate_job(options: EvaluateOptions) -> tuple[int, Evaluation]:
    """This rank's number, and the result."""
    world = initialize(_layout(options))
    build: Callable[[dict[str, Any]], list[Chunk]]
    if options.run is None:
        pretrained = world.from_rank_0(lambda: Pretrained.find(options.from_pretrained or "", options.revision))
        build = partial(models.build_pretrained, world, pretrained)
        tokenizer = pretrained.origin.tokenizer
        seq_length = min(PRETRAINED_SEQ_LENGTH, pretrained.architecture.max_position_embeddings or 1)
        masks = Masks()
    else:
        saved = world.from_rank_0(partial(_saved_model, options.run, options))
        build = partial(models.build_saved, world, saved)
        tokenizer = saved.tokenizer
        seq_length = saved.seq_length
        masks = saved.masks
    with world.together():
        if options.eod_token is not None:
            masks = replace(masks, eod_token=options.eod_token)

        def make_dataset(corpus: Corpus, pad_if_short: bool = False) -> GPTDataset:
            packing: Packing = "best-fit" if masks.packing == "best-fit" else default_packing(corpus, ())
            switches = asdict(replace(masks, packing=packing))
            return GPTDataset(corpus, options.seq_length or seq_length, pad_if_short=pad_if_short, **switches)

        paths = DataPaths(data_path=options.data_path, split=options.split or "0,1,0")
        data = DataLists.from_paths(paths).blend("valid", make_dataset)
        if data is None:
            raise ConfigError(f"the split {options.split!r} gives validation no share.")
        check_tokenizer(tokenizer, data.corpora().values())  # before the weights are read
    model = build({"bf16": options.bf16, "fp16": options.fp16, "forward_only": True})
    return world.rank, evaluate(world, model, data)


def _saved_model(run: str, options: EvaluateOptions) -> SavedModel:
    return SavedModel.read(find_checkpoints(run, options.saved.step)[0]).completed(options.saved.settings())


def _layout(options: EvaluateOptions) -> Layout:
    return Layout(
        options.micro_batch_size,
        tensor=options.tensor_model_parallel_size,
        pipeline=options.pipeline_model_parallel_size,
        expert=options.expert_model_parallel_size,
        sequence_parallel=options.sequence_parallel and options.tensor_model_parallel_size > 1,
    )
