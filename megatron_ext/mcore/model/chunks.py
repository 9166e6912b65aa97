"""Looking inside a model. A model is a list of chunks, one for each virtual stage, each under Megatron's wrappers."""

import re
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import torch
import torch.distributed as dist
import xxhash
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedStateDict, is_main_replica
from megatron.core.distributed import DistributedDataParallel
from megatron.core.transformer.module import Float16Module, MegatronModule

from megatron_ext.corpus.sidecar import TokenizerRecord
from megatron_ext.errors import ConfigError
from megatron_ext.parallel import World
from megatron_ext.runfolder.manifest import Origin

Chunk: TypeAlias = MegatronModule
"""This rank's part of one virtual stage, bare or wrapped."""

Model: TypeAlias = Chunk | Sequence[Chunk]
"""What users pass as a model: the chunks, or the only one."""

_WRAPPERS = (DistributedDataParallel, Float16Module)


def as_list(model: Model) -> list[Chunk]:
    if isinstance(model, list | tuple):
        return list(model)
    return [model]


def unwrap(chunk: Chunk) -> Chunk:
    """The model itself, without the wrappers for data parallelism and 16-bit floats."""
    while isinstance(chunk, _WRAPPERS):
        chunk = chunk.module
    return chunk


def is_wrapped(chunk: Chunk) -> bool:
    """Whether it is in one of Megatron's data-parallel wrappers."""
    return hasattr(chunk, "ddp_config")


def check_wrapped(chunks: list[Chunk]) -> None:
    """Refuse a bare model. One that has no `config` gets that of its wrapper."""
    if not chunks or not all(map(is_wrapped, chunks)):
        raise ConfigError("each chunk of the model must be wrapped in Megatron's DistributedDataParallel.")
    for chunk in chunks:
        if not hasattr(unwrap(chunk), "config"):
            unwrap(chunk).config = chunk.config
        check_all_reduced(chunk)


def check_all_reduced(chunk: Chunk) -> None:
    """The wrapper averages the gradients of only those parameters that were trainable when it was made."""
    if isinstance(chunk, DistributedDataParallel):
        for name, parameter in unwrap(chunk).named_parameters():
            if parameter.requires_grad and parameter not in chunk.param_to_bucket_group:
                raise ConfigError(
                    f"the parameter {name} was added or unfrozen after the model was wrapped in "
                    "DistributedDataParallel, so its replicas would drift apart. Wrap the model once it is complete."
                )


def set_training(chunks: list[Chunk], training: bool) -> None:
    """Turn dropout on or off. `train()` walks every module, so it is called only for a change."""
    for chunk in chunks:
        if chunk.training != training or unwrap(chunk).training != training:
            chunk.train(training)


def checkpoint_metadata(stacked: bool = True) -> dict[str, object]:
    """What Megatron's `sharded_state_dict` methods take. `stacked`: each weight is stacked over the layers."""
    return {
        "distrib_optim_sharding_type": "fully_reshardable",
        "chained_optim_avoid_prefix": True,
        "singleton_local_shards": not stacked,
        "non_homogeneous_layers": not stacked,
        "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
    }


def sharded_weights(chunk: Chunk, stacked: bool = True) -> ShardedStateDict:
    """The chunk's weights, each with its name and its place in the tensors of the whole model."""
    return unwrap(chunk).sharded_state_dict(metadata=checkpoint_metadata(stacked))


def note_exact_values(parameter: torch.Tensor, values: torch.Tensor) -> None:
    """After writing them to it. An optimizer takes an fp8 parameter's main weights from a copy on the host."""
    if (exact := getattr(parameter, "_high_precision_init_val", None)) is not None:
        exact.copy_(values)


def vocab_size(chunk: Chunk) -> int | None:
    """Without padding, where that is known."""
    model = unwrap(chunk)
    return getattr(model, "unpadded_vocab_size", getattr(model, "vocab_size", None))


def check_positions(chunk: Chunk, seq_length: int) -> None:
    """Refuse sequences that are longer than a table of learned positions."""
    model = unwrap(chunk)
    learned = getattr(model, "position_embedding_type", None) == "learned_absolute"
    if learned and model.max_sequence_length < seq_length:
        raise ConfigError(f"seq_length {seq_length} exceeds the model's {model.max_sequence_length} positions.")


def is_expert_stack(parameter: torch.Tensor) -> bool:
    """Whether it has a matrix for each of a rank's experts: see `experts.StackedLinear`."""
    return getattr(parameter, "is_expert_stack", False)


def named_parameters(chunk: Chunk) -> Iterator[tuple[str, torch.nn.Parameter]]:
    """By the names that they have in one process. Megatron counts layers and experts anew on each rank.

    A stack of experts comes once for each expert of the layer, under the name that Megatron's own have.
    """
    model = unwrap(chunk)
    numbers = _global_numbers(model)
    tied = getattr(model, "share_embeddings_and_output_weights", False)
    for name, parameter in model.named_parameters():
        if tied and name == "output_layer.weight":
            yield "embedding.word_embeddings.weight", parameter
            continue
        parts = name.split(".")
        renamed = [str(numbers.get(".".join(parts[: end + 1]), part)) for end, part in enumerate(parts)]
        name = ".".join(renamed)
        if is_expert_stack(parameter):
            for number in range(model.config.num_moe_experts):
                yield name.replace(".experts.", f".experts.local_experts.{number}."), parameter
        else:
            yield name, parameter


def _global_numbers(model: Chunk) -> dict[str, int]:
    """For the path of each layer and expert on this rank, its number in the whole model."""
    numbers = {}
    for path, module in model.named_modules():
        if re.fullmatch(r"decoder\.layers\.\d+", path):
            numbers[path] = module.layer_number - 1
        for local, number in enumerate(getattr(module, "local_expert_indices", ())):
            numbers[f"{path}.experts.local_experts.{local}"] = number
    return numbers


def gather_weights(chunks: list[Chunk]) -> None:
    """With `overlap_param_gather`, the other replicas' updates would arrive only in the next forward pass."""
    for chunk in chunks:
        if is_wrapped(chunk) and chunk.ddp_config.overlap_param_gather:
            chunk.start_param_sync(force_sync=True)


def check_replicas(world: World, chunks: list[Chunk]) -> None:
    """Replicas that begin with different weights never meet, and nothing else would show it."""
    parameters = [parameter for chunk in chunks for parameter in chunk.parameters()]
    dense = [each for each in parameters if getattr(each, "allreduce", True)]
    experts = [each for each in parameters if not getattr(each, "allreduce", True)]
    dense_differ = _differ(world, dense, parallel_state.get_data_parallel_group(with_context_parallel=True))
    experts_differ = _differ(world, experts, parallel_state.get_expert_data_parallel_group())
    if world.any_rank(dense_differ or experts_differ):
        raise ConfigError(
            "the data-parallel replicas begin with different weights. Call broadcast_params() on each chunk "
            "before you build the optimizer."
        )


@torch.no_grad()
def _differ(world: World, weights: list[torch.nn.Parameter], replicas: dist.ProcessGroup) -> bool:
    """Whether the sum of the weights' magnitudes varies between the replicas."""
    total = torch.zeros((), dtype=torch.float64, device=world.device)
    for weight in weights:
        total += weight.abs().sum(dtype=torch.float32)
    bounds = torch.stack([total, -total])
    dist.all_reduce(bounds, dist.ReduceOp.MAX, replicas)
    largest, minus_smallest = bounds.tolist()
    return bool(largest + minus_smallest > 1e-6 * largest)


@torch.no_grad()
def weight_norm(world: World, chunks: list[Chunk]) -> float:
    """The norm of all parameters of the whole model. A collective."""
    gather_weights(chunks)
    norms = [torch.zeros((), device=world.device)]
    for chunk in chunks:
        for entry in nested_values(sharded_weights(chunk)):
            if isinstance(entry.data, torch.nn.Parameter) and is_main_replica(entry.replica_id):
                norms.append(torch.linalg.vector_norm(entry.data, dtype=torch.float32))
    squares = torch.stack(norms).square().sum()
    dist.all_reduce(squares)
    return float(squares.sqrt())


def replicas_are_identical(world: World, chunks: list[Chunk]) -> bool:
    """Whether all replicas have the same bits in their parameters. A collective, which copies them to the host."""
    gather_weights(chunks)
    digests = {True: xxhash.xxh3_64(), False: xxhash.xxh3_64()}  # of the dense parameters, and of the experts'
    for chunk in chunks:
        for parameter in chunk.parameters():
            digests[getattr(parameter, "allreduce", True)].update(parameter.detach().float().cpu().numpy().tobytes())
    groups = {
        True: parallel_state.get_data_parallel_group(with_context_parallel=True),
        False: parallel_state.get_expert_data_parallel_group(),
    }
    differ = False
    for kind, group in groups.items():
        own = digests[kind].intdigest() >> 2
        bounds = torch.tensor([own, -own], device=world.device)
        dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
        differ |= bool(bounds.sum())
    return not world.any_rank(differ)


def origin_of(chunk: Chunk) -> Origin | None:
    """The Hugging Face model that it was loaded from, directly or through a checkpoint."""
    return getattr(unwrap(chunk), "weights_origin", None)


def tokenizer_of(chunk: Chunk) -> TokenizerRecord | None:
    """That of the weights that it was built with, if it is known."""
    return getattr(unwrap(chunk), "weights_tokenizer", None)
