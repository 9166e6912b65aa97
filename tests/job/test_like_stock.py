"""The same flags, given to `pretrain` and to a stock script on the megatron-core 0.21 wheel."""

import contextlib
import dataclasses
import enum
import functools
import io
import runpy
import sys

import pytest
import torch

from megatron_ext import cli
from megatron_ext.mcore import VERSION
from megatron_ext.testing import run_on_ranks
from tests.helpers import ROOT, words

pytestmark = pytest.mark.skipif(VERSION < (0, 21), reason="the example script is for megatron-core 0.21")

COMMON = """--num-layers 4 --hidden-size 64 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16
    --hidden-dropout 0 --attention-dropout 0 --tokenizer-type NullTokenizer --vocab-size 256 --micro-batch-size 2
    --global-batch-size 8 --train-iters 10 --lr 3e-3 --min-lr 3e-4 --lr-warmup-iters 2 --lr-decay-style cosine
    --weight-decay 0.1 --adam-beta2 0.95 --clip-grad 1.0 --split 80,20,0 --eval-interval 100 --eval-iters 1
    --num-workers 0 --data-cache-path cache"""
LLAMA = """--position-embedding-type rope --rotary-base 500000 --normalization RMSNorm --swiglu --disable-bias-linear
    --untie-embeddings-and-output-weights --ffn-hidden-size 96 --use-distributed-optimizer"""
GROUPED = "--group-query-attention --num-query-groups 2"
JOBS = {
    "GPT-3": "--init-method-std 0.06 --pipeline-model-parallel-size 2 --num-layers-per-virtual-pipeline-stage 1",
    "Llama": f"{LLAMA} {GROUPED} --use-rope-scaling --overlap-grad-reduce --overlap-param-gather",
    "Llama, TP=2": f"{LLAMA} {GROUPED} --tensor-model-parallel-size 2 --sequence-parallel",
    "Mixtral": f"""{LLAMA} {GROUPED} --num-experts 4 --moe-router-topk 2 --moe-router-load-balancing-type aux_loss
        --moe-aux-loss-coeff 1e-2 --expert-model-parallel-size 2""",
    "DeepSeek": f"""{LLAMA} --multi-latent-attention --q-lora-rank 24 --kv-lora-rank 16 --qk-head-dim 16
        --qk-pos-emb-head-dim 8 --v-head-dim 12 --qk-layernorm --num-experts 8 --moe-layer-freq [0]+[1]*3
        --moe-ffn-hidden-size 32 --moe-shared-expert-intermediate-size 32 --moe-router-topk 4
        --moe-router-num-groups 2 --moe-router-group-topk 1 --moe-router-score-function sigmoid
        --moe-router-enable-expert-bias --moe-router-topk-scaling-factor 2.5 --moe-router-dtype fp32
        --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 1e-3 --moe-token-dispatcher-type alltoall
        --expert-model-parallel-size 2 --mtp-num-layers 1 --mtp-loss-scaling-factor 0.3""",
}


def plain(value):
    """A function counts by its name and arguments, as each process has its own."""
    if isinstance(value, functools.partial):
        return plain(value.func), {name: plain(each) for name, each in value.keywords.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, str | int | float | enum.Enum | torch.dtype | None):
        return value
    return getattr(value, "__name__", type(value).__name__)


def settings(model, optimizer):
    configs = (model[0].config, optimizer.config, model[0].ddp_config)
    return [{each.name: plain(getattr(config, each.name)) for each in dataclasses.fields(config)} for config in configs]


def stock_job(flags):
    """The example script, watched as it sets its model up and as it steps."""
    from megatron.training import training

    seen = {"losses": []}
    set_up, step = training.setup_model_and_optimizer, training.train_step

    @functools.wraps(set_up)
    def watch_set_up(*args, **kwargs):
        seen["model"], seen["optimizer"], _ = built = set_up(*args, **kwargs)
        seen["weights"] = [{k: v.detach().clone() for k, v in each.named_parameters()} for each in seen["model"]]
        return built

    @functools.wraps(step)
    def watch_step(*args, **kwargs):
        result = step(*args, **kwargs)
        seen["losses"] += [float(result[0]["lm loss"])] if result[0] else []
        return result

    training.setup_model_and_optimizer, training.train_step = watch_set_up, watch_step
    sys.argv = ["stock_pretrain.py", *flags]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(SystemExit):
        runpy.run_path(str(ROOT / "examples/stock_pretrain.py"), run_name="__main__")
    return seen["weights"], settings(seen["model"], seen["optimizer"]), seen["losses"]


def our_job(flags, weights_by_rank):
    from megatron_ext.train.trainer import Trainer

    trainer = Trainer.from_options(cli.parse("pretrain", [*flags, "--data-order", "megatron"]))
    for chunk, weights in zip(trainer.model, weights_by_rank[trainer.world.rank], strict=True):
        for name, parameter in chunk.named_parameters():
            matrices = {name: parameter}
            if parameter.dim() == 3:
                matrices = {
                    name.replace(".experts.", f".experts.local_experts.{n}."): x for n, x in enumerate(parameter)
                }
            for stock_name, matrix in matrices.items():
                matrix.detach().copy_(weights.pop(stock_name))
        assert not weights
    trainer.optimizer.reload_model_params()
    losses = [result.loss for result in trainer.run()]
    return settings(trainer.model, trainer.optimizer), losses


# The fields of Megatron's three configuration objects that may differ.
MAY_DIFFER = {
    # The Trainer skips such a step.
    "check_for_nan_in_grad",
    # Our defaults
    "fp8_recipe",
    "moe_token_dispatcher_type",
    # On here, for our kernels
    "gradient_accumulation_fusion",
    "moe_grouped_gemm",
    # On here. Only Megatron's unfused attention reads it, which we do not use.
    "attention_softmax_in_fp32",
    # They differ only in an fp32 run, where they change nothing.
    "grad_reduce_in_fp32",
    "grad_scale_func",
    # They differ only without overlapped reduction, or without a pipeline, where they change nothing.
    "no_sync_func",
    "grad_sync_func",
    # Megatron sets it where all linear layers have biases anyway.
    "add_qkv_bias",
    # The parts of a step are not timed.
    "timers",
    "barrier_with_L1_time",
    # Left unset, which means the same
    "use_cpu_initialization",
    "cp_comm_type",
    "tensor_parallel_num_weight_shards",
    "tensor_parallel_num_sequence_shards",
    "expert_tensor_parallel_num_weight_shards",
    # Left unset. Only the NCCL dispatcher for experts reads it, and then refuses packed rows.
    "max_seq_length_per_sample",
    # They belong to features that these jobs do not use.
    "data_parallel_sharding_strategy",
    "expert_data_parallel_sharding_strategy",
    "optimizer_offload_fraction",
    "hash_moe_vocab_size",
    "inference_sampling_seed",
    "muon_momentum",
}


@pytest.mark.parametrize("name", JOBS)
def test_settings_and_losses_are_those_of_a_stock_script(corpus, name, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # as `launch` does
    flags = words(COMMON, JOBS[name], "--data-path", corpus)
    stock = run_on_ranks(stock_job, 2, flags)
    _, their_settings, their_losses = stock[-1]
    our_settings, our_losses = run_on_ranks(our_job, 2, flags, [each[0] for each in stock])[-1]

    assert len(our_losses) == 10
    assert our_losses == pytest.approx(their_losses, abs=1e-5)
    differences = {
        field: (ours.get(field), theirs.get(field))
        for ours, theirs in zip(our_settings, their_settings, strict=True)
        for field in ours.keys() | theirs.keys()
        if ours.get(field) != theirs.get(field)
    }
    unexpected = {field: differences[field] for field in sorted(differences.keys() - MAY_DIFFER)}
    assert not unexpected, str(unexpected)
