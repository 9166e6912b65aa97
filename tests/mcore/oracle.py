"""Whole-model gradients, from the ranks under test and from plain autograd in one process."""

import torch

import megatron_ext as mx

MODEL = {"vocab_size": 100, "max_position_embeddings": 16, "num_layers": 4, "hidden_size": 32}
MODEL |= {"num_attention_heads": 4, "hidden_dropout": 0.0, "attention_dropout": 0.0, "init_method_std": 0.1}
LLAMA = {"position_embedding_type": "rope", "normalization": "RMSNorm", "swiglu": True, "num_query_groups": 2}
LLAMA |= {"untie_embeddings_and_output_weights": True, "add_bias_linear": False}


def rows(lengths=(16,) * 8, device="cpu"):
    """Samples whose loss masks differ widely."""
    generator, samples = torch.Generator().manual_seed(1), []
    for number, length in enumerate(lengths):
        text = torch.randint(100, (1, length + 1), generator=generator)
        mask = (torch.arange(length) <= number * 5 % length).float()[None]
        sample = {"tokens": text[:, :-1], "labels": text[:, 1:], "loss_mask": mask}
        sample["position_ids"] = torch.arange(length)[None]
        samples.append({key: value.contiguous().to(device) for key, value in sample.items()})
    return samples


def in_batches(samples, size):
    """Microbatches of several samples each."""
    groups = [samples[start : start + size] for start in range(0, len(samples), size)]
    return [{key: torch.cat([sample[key] for sample in group]) for key in group[0]} for group in groups]


def shards(chunks, value):
    """(name, whole shape, offset, `value(parameter)`) for each piece of the model on this rank."""
    from megatron.core.dist_checkpointing.dict_utils import nested_values
    from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory

    from megatron_ext.mcore.model.chunks import sharded_weights

    found = []
    for entry in nested_values([sharded_weights(chunk) for chunk in chunks]):
        if isinstance(entry, ShardedTensor | ShardedTensorFactory):
            entry.data = value(entry.data).detach().cpu().clone()
            for shard in nested_values([entry.build() if isinstance(entry, ShardedTensorFactory) else entry]):
                found.append((shard.key, shard.global_shape, shard.global_offset, shard.data))
    return found


def assemble(pieces):
    whole = {}
    for key, shape, offset, data in pieces:
        sizes = (1,) * (len(shape) - data.dim()) + tuple(data.shape)
        target = whole.setdefault(key, torch.full(shape, torch.nan))
        place = target[tuple(slice(at, at + size) for at, size in zip(offset, sizes, strict=True))]
        assert place.isnan().all() or torch.allclose(place, data.view(sizes), atol=1e-7), f"replicas of {key} differ"
        place.copy_(data.view(sizes))
    return whole


def in_one_process(samples, options):
    """No scheduler and no DDP: the sum of all unmasked losses over their count."""
    from megatron_ext.mcore.model.chunks import unwrap

    model = unwrap(mx.build_gpt(mx.initialize(mx.Layout()), **{**MODEL, **options})[0])
    losses = [model(s["tokens"], s["position_ids"], None, labels=s["labels"]) * s["loss_mask"] for s in samples]
    loss = sum(each.sum() for each in losses) / sum(sample["loss_mask"].sum() for sample in samples)
    parameters = list(model.parameters())
    gradients = dict(zip(parameters, torch.autograd.grad(loss, parameters, materialize_grads=True), strict=True))
    return loss.item(), shards([model], gradients.__getitem__)


def on_layout(layout, samples, options, seq_length=16, without=None, **scheduler_options):
    from megatron_ext.mcore.runtime import workarounds

    workarounds.applied.add(without)
    world = mx.initialize(layout)
    model = mx.build_gpt(world, **{**MODEL, **options})
    mx.register_microbatch_calculator(mx.BatchSchedule.constant(len(samples)), 1, world.data_size)
    kind = mx.PipelineScheduler if layout.pipeline > 1 else mx.NonPipelineScheduler
    scheduler = kind(world, model, seq_length=seq_length, **scheduler_options)
    mine = [{k: v.to(world.device) for k, v in s.items()} for s in samples[world.data_rank :: world.data_size]]
    for _ in range(2):  # the second must not add to the first
        output = scheduler.forward_backward_step(iter(mine))
    return output.loss, shards(model, lambda parameter: getattr(parameter, "main_grad", parameter)), output.metrics


def relative_error(results, reference):
    ours, theirs = assemble(piece for result in results for piece in result[1]), assemble(reference[1])
    assert ours.keys() == theirs.keys()
    return max(float((ours[key] - theirs[key]).norm() / theirs[key].norm().clamp(min=1e-4)) for key in theirs)


def assert_equal_to(results, reference, tolerance=1e-5):
    assert len({result[0] for result in results}) == 1, "ranks report different losses"
    assert abs(results[0][0] - reference[0]) < tolerance
    assert relative_error(results, reference) < tolerance
