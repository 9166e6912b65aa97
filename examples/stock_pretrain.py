"""A stock script for megatron-core 0.21. The one line with `mx.adapt` gives --rampup-batch-size back.

megatron-ext launch --cpu --nproc 2 examples/stock_pretrain.py --rampup-batch-size 2 2 24 MEGATRON_FLAGS
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from megatron.core import tensor_parallel
from megatron.core.enums import ModelType
from megatron.core.utils import get_attr_wrapped_model
from megatron.training import pretrain
from megatron.training.argument_utils import (
    gpt_config_from_args,
    gpt_data_config_from_args,
    pretrain_cfg_container_from_args,
)
from megatron.training.arguments import parse_and_validate_args
from megatron.training.datasets.providers import build_gpt_datasets
from megatron.training.global_vars import set_run_config
from megatron.training.losses import language_model_loss

import megatron_ext as mx

pretrain = mx.adapt(pretrain)


def forward_step(
    data_iterator: Iterator[dict[str, torch.Tensor]] | None, model: torch.nn.Module
) -> tuple[torch.Tensor, Callable | None]:
    """One microbatch: the model's output, and the function that turns it into a loss."""
    is_first_stage = get_attr_wrapped_model(model, "pre_process")
    is_last_stage = get_attr_wrapped_model(model, "post_process")
    if not is_first_stage and not is_last_stage:
        return model(None, None, None), None  # the pipeline schedule has set its input
    data = None
    if data_iterator is not None:
        data = next(data_iterator)
    batch = tensor_parallel.broadcast_data(["tokens", "labels", "position_ids"], data, torch.int64)
    batch |= tensor_parallel.broadcast_data(["loss_mask"], data, torch.float32)
    output = model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"])
    return output, partial(language_model_loss, batch["loss_mask"])


if __name__ == "__main__":
    args = parse_and_validate_args()
    config = pretrain_cfg_container_from_args(
        args, gpt_config_from_args(args), data_cfg=gpt_data_config_from_args(args)
    )
    set_run_config(config)
    build_gpt_datasets.is_distributed = True
    pretrain(config, build_gpt_datasets, ModelType.encoder_or_decoder, forward_step)
