"""What Megatron's schedules and checkpoints ask of a model that `build_gpt` did not build."""

import inspect

from megatron.core.enums import ModelType

from megatron_ext.errors import ConfigError
from megatron_ext.mcore.model.chunks import Chunk, check_wrapped, is_wrapped, unwrap

_FOR_A_PIPELINE = {
    "set_input_tensor": "a method set_input_tensor(tensors), whose tensors[0] is the output of the stage before",
    "pre_process": "pre_process, True in the first chunk of the first stage",
    "post_process": "post_process, True in the last chunk of the last stage",
    "share_embeddings_and_output_weights": "share_embeddings_and_output_weights, False unless it ties them",
}


def complete(chunk: Chunk, stages: int) -> None:
    """Add what goes without saying, and refuse a model that lacks what only its author can give."""
    model = unwrap(chunk)
    if is_wrapped(chunk):
        check_wrapped([chunk])
    if not hasattr(model, "config"):
        raise ConfigError(f"{type(model).__name__} needs its TransformerConfig as the attribute `config`.")
    if not hasattr(model, "model_type"):
        model.model_type = ModelType.encoder_or_decoder
    if stages == 1:
        for name, value in {"set_input_tensor": _take_no_input, "pre_process": True, "post_process": True}.items():
            if not hasattr(model, name):
                setattr(model, name, value)
    elif missing := [advice for name, advice in _FOR_A_PIPELINE.items() if not hasattr(model, name)]:
        raise ConfigError(f"to run on {stages} pipeline stages, {type(model).__name__} needs {'; '.join(missing)}.")


def _take_no_input(_tensors: object) -> None:
    """A single stage has none before it."""


def check_takes_gpt_arguments(chunk: Chunk) -> None:
    """Refuse a model that the default forward step cannot call."""
    model = unwrap(chunk)
    try:
        inspect.signature(model.forward).bind(None, None, None, labels=None, packed_seq_params=None)
    except TypeError:
        raise ConfigError(
            f"{type(model).__name__}.forward does not take (tokens, position_ids, attention_mask, labels=, "
            "packed_seq_params=), as Megatron's GPT model does. Give a forward_step that calls it."
        ) from None


def check_can_be_saved(chunk: Chunk) -> None:
    model = unwrap(chunk)
    if not hasattr(model, "sharded_state_dict"):
        raise ConfigError(
            f"checkpoints need {type(model).__name__}.sharded_state_dict. Derive the class from "
            "megatron.core.transformer.module.MegatronModule, which has one."
        )
