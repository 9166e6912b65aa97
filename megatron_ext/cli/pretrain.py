"""megatron-ext pretrain: the built-in GPT recipe."""

import argparse
from typing import Any

from megatron_ext import signals
from megatron_ext.cli import recipe_flags
from megatron_ext.cli.recipe_flags import at_most_one, flag, layout_from, require
from megatron_ext.cli.recipe_plan import plan_from
from megatron_ext.corpus.reader import common_tokenizer
from megatron_ext.errors import ConfigError
from megatron_ext.plan import Plan
from megatron_ext.step.policy import StepPolicy

configure = recipe_flags.configure

# Flags that are keywords of the same name for build_gpt, build_optimizer, StepPolicy and Trainer.
_MODEL = """num_layers hidden_size num_attention_heads ffn_hidden_size kv_channels num_query_groups hidden_dropout
    attention_dropout init_method_std normalization position_embedding_type rotary_base rotary_percent swiglu
    untie_embeddings_and_output_weights add_qkv_bias qk_layernorm make_vocab_size_divisible_by bf16 fp16 fp8_recipe
    recompute_granularity recompute_method recompute_num_layers use_distributed_optimizer overlap_grad_reduce seed
    overlap_param_gather"""
_MOE = """moe_ffn_hidden_size moe_router_topk moe_aux_loss_coeff moe_z_loss_coeff moe_router_load_balancing_type
    moe_token_dispatcher_type moe_router_pre_softmax"""
_SCALING = "loss_scale initial_loss_scale min_loss_scale loss_scale_window hysteresis"
_OPTIMIZER = f"optimizer lr min_lr clip_grad weight_decay adam_beta1 adam_beta2 adam_eps {_SCALING}"
_POLICY = "clip_from_step skip_above spike_factor spike_window max_consecutive_skips"
_TRAINER = """load finetune seed eval_interval eval_iters full_validation save_interval keep_checkpoints
    exit_interval log_interval exit_duration_in_mins tensorboard_dir num_workers decrease_batch_size_if_needed
    allow_plan_change"""
_NEEDS = {
    "num_experts": _MOE,
    "fp16": _SCALING,
    "fp8_format": "fp8_recipe",
    "recompute_granularity": "recompute_method recompute_num_layers",
    "use_rope_scaling": "rope_scaling_factor",
    "load": "finetune",
    "save": "save_interval keep_checkpoints",
}


def _given(args: argparse.Namespace, names: str) -> dict[str, Any]:
    return {name: value for name in names.split() if (value := getattr(args, name)) is not None and value is not False}


def check(args: argparse.Namespace, world_size: int) -> None:
    """Refuse what can be refused without torch."""
    require(args, "num_layers", "hidden_size", "num_attention_heads", "lr")
    at_most_one(args, "bf16", "fp16")
    for needed, names in _NEEDS.items():
        if not getattr(args, needed) and (given := _given(args, names)):
            raise ConfigError(f"{flag(next(iter(given)))} needs {flag(needed)}.")
    data_size = layout_from(args).data_parallel_size(world_size)
    _policy(args)
    if args.data_order == "instant":
        _vocab_size(args, plan_from(args, data_size))


def _vocab_size(args: argparse.Namespace, plan: Plan) -> int:
    if args.vocab_size is None and (tokenizer := common_tokenizer(plan.corpora())):
        return int(tokenizer["vocab_size"])
    require(args, "vocab_size")
    plan.check_vocabulary(args.vocab_size)
    return int(args.vocab_size)


def _policy(args: argparse.Namespace) -> StepPolicy:
    listed = None if args.skip_steps is None else " ".join(args.skip_steps)
    return StepPolicy(clip_norm=args.clip_grad or None, skip_steps=listed, **_given(args, _POLICY))


def _model_settings(args: argparse.Namespace, plan: Plan) -> dict[str, Any]:
    renamed = {
        "vocab_size": _vocab_size(args, plan),
        "max_position_embeddings": args.max_position_embeddings or args.seq_length,
        "backend": args.backend.replace("transformer_engine", "te"),
        "layernorm_epsilon": args.norm_epsilon,
        "num_moe_experts": args.num_experts,
        "rope_scaling_factor": (args.rope_scaling_factor or 8.0) if args.use_rope_scaling else None,
        "fp8": args.fp8_format,
        "add_bias_linear": False if args.disable_bias_linear else None,
        "num_query_groups": args.num_query_groups or (1 if args.group_query_attention else None),
    }
    return _given(args, f"{_MODEL} {_MOE}") | {name: value for name, value in renamed.items() if value is not None}


def _durations(args: argparse.Namespace, plan: Plan) -> dict[str, str]:
    durations = {}
    for name in ("decay", "warmup", "wsd_decay"):
        if given := at_most_one(args, f"lr_{name}_iters", f"lr_{name}_samples"):
            durations[name] = f"{getattr(args, given)} {'steps' if given.endswith('iters') else 'samples'}"
    if at_most_one(args, "lr_warmup_fraction", "lr_warmup_iters", "lr_warmup_samples") == "lr_warmup_fraction":
        durations["warmup"] = (
            f"{int(args.lr_warmup_fraction * plan.samples_in(durations.get('decay', plan.length)))} samples"
        )
    return durations


def run(args: argparse.Namespace) -> int:
    from megatron_ext import LRSchedule, Trainer, build_gpt, build_optimizer, initialize

    world = initialize(layout_from(args), timeout_minutes=args.distributed_timeout_minutes)
    with world.together():
        check(args, world.size)
        plan = plan_from(args, world.data_size)
    schedule = LRSchedule(style=args.lr_decay_style, wsd_style=args.lr_wsd_decay_style, **_durations(args, plan))
    model = build_gpt(world, **_model_settings(args, plan))
    optimizer = build_optimizer(model, **_given(args, _OPTIMIZER))
    options = _given(args, _TRAINER)
    trainer = Trainer(
        world, plan, model, optimizer, directory=args.save, lr_schedule=schedule, policy=_policy(args), **options
    )
    for _ in trainer.run():
        pass
    return signals.state.status or signals.FINISHED
