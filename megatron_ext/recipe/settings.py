"""From the recipe's options to the arguments of `build_gpt`, `StepPolicy` and `LRSchedule`. None of it needs torch."""

from typing import Any, NamedTuple

from megatron_ext.corpus.reader import common_tokenizer
from megatron_ext.errors import ConfigError
from megatron_ext.files import local_path
from megatron_ext.options import Options
from megatron_ext.plan import Plan
from megatron_ext.recipe.options import PretrainOptions, required
from megatron_ext.recipe.plan import layout_from, plan_from
from megatron_ext.recipe.training_options import LearningRateOptions
from megatron_ext.step.policy import StepPolicy

_LLAMA_3_ROPE_SCALING = 8.0


def check(options: PretrainOptions, world_size: int) -> None:
    """Refuse all that can be refused before any rank has started."""
    check_flags(options)
    data_size = layout_from(options).data_parallel_size(world_size)
    if options.data.data_order == "instant":
        vocab_size(options, plan_from(options, data_size))


def check_flags(options: PretrainOptions) -> None:
    """The part of `check` that opens no corpus."""
    required(options.model.num_layers, "--num-layers")
    required(options.model.hidden_size, "--hidden-size")
    required(options.model.num_attention_heads, "--num-attention-heads")
    required(options.optimizer.lr, "--lr")
    options.check_combinations()
    step_policy(options)
    run = options.trainer
    for flag, path in {"--save": run.directory, "--load": run.load, "--tensorboard-dir": run.tensorboard_dir}.items():
        if path is not None:
            local_path(path, flag)
    model = options.model
    if model.moe_router_load_balancing_type == "sinkhorn" and model.moe_aux_loss_coeff:
        raise ConfigError("sinkhorn routing has no balancing loss, so leave out --moe-aux-loss-coeff.")


def keywords(group: Options) -> dict[str, Any]:
    """A group's options as keyword arguments. Those that are unset or off are left to the callee's defaults."""
    return {option.name: value for option, value in group.items() if value is not None and value is not False}


def vocab_size(options: PretrainOptions, plan: Plan) -> int:
    """The given size, which must hold the corpora's tokens, or else that of their tokenizer."""
    given = options.translated.vocab_size
    if given is None and (tokenizer := common_tokenizer(plan.corpora())):
        return int(tokenizer["vocab_size"])
    given = required(given, "--vocab-size")
    plan.check_vocabulary(given)
    return given


def model_keywords(options: PretrainOptions, plan: Plan) -> dict[str, Any]:
    """For `build_gpt`."""
    flags = options.translated
    model = keywords(options.model)
    model["seed"] = options.data.seed
    model["vocab_size"] = vocab_size(options, plan)
    model["max_position_embeddings"] = flags.max_position_embeddings or plan.seq_length
    model["backend"] = flags.backend.replace("transformer_engine", "te")
    if flags.group_query_attention:
        model.setdefault("num_query_groups", 1)
    if flags.disable_bias_linear:
        model["add_bias_linear"] = False
    if flags.use_rope_scaling:
        model["rope_scaling_factor"] = flags.rope_scaling_factor or _LLAMA_3_ROPE_SCALING
    return model


def step_policy(options: PretrainOptions) -> StepPolicy:
    policy = keywords(options.policy)
    if options.policy.skip_steps is not None:
        policy["skip_steps"] = " ".join(options.policy.skip_steps)
    if options.optimizer.clip_grad:
        policy["clip_norm"] = options.optimizer.clip_grad
    return StepPolicy(**policy)


class Horizons(NamedTuple):
    """The durations of an `LRSchedule`."""

    warmup: str
    decay: str | None
    wsd_decay: str | None


def horizons(options: LearningRateOptions, plan: Plan) -> Horizons:
    decay = _duration(options.lr_decay_iters, options.lr_decay_samples)
    warmup = _duration(options.lr_warmup_iters, options.lr_warmup_samples)
    if options.lr_warmup_fraction is not None:
        warmup = f"{int(options.lr_warmup_fraction * plan.samples_in(decay or plan.length))} samples"
    return Horizons(warmup or "0 samples", decay, _duration(options.lr_wsd_decay_iters, options.lr_wsd_decay_samples))


def _duration(steps: int | None, samples: int | None) -> str | None:
    if steps is not None:
        return f"{steps} steps"
    if samples is not None:
        return f"{samples} samples"
    return None
