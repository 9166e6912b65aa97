"""All options of `pretrain`, which `plan` and `trace` take as well.

They are Megatron's flags with Megatron's meanings, unless their help begins with "ours".
"""

from dataclasses import dataclass
from typing import Literal, TypeVar

from megatron_ext.errors import ConfigError
from megatron_ext.options import Options, PositiveFloat, group, option
from megatron_ext.recipe.data_options import BatchOptions, DataOptions
from megatron_ext.recipe.model_options import LayoutOptions, ModelOptions, TranslatedModelOptions
from megatron_ext.recipe.training_options import LearningRateOptions, OptimizerOptions, PolicyOptions, TrainerOptions

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class AlwaysTrueOptions(Options):
    """Megatron's flags that ask for what the recipe does anyway. Nothing reads them."""

    use_mcore_models: bool = option(False, "the model is always Megatron-Core's")
    exit_signal_handler: bool = option(False, "a stop signal always leads to a save")
    override_opt_param_scheduler: bool = option(
        False, "hyperparameters always come from the flags", flag="--override-opt_param-scheduler"
    )
    no_create_attention_mask_in_dataloader: bool = option(False, "no dense attention mask is ever made")
    no_gradient_accumulation_fusion: bool = option(False, "that fusion is always off")
    no_masked_softmax_fusion: bool = option(False, "that fusion is always off")
    no_persist_layer_norm: bool = option(False, "the persistent norm kernel is never used")
    ckpt_format: Literal["torch_dist"] | None = option(None, "checkpoints always have this format")


@dataclass(frozen=True, kw_only=True)
class PretrainOptions(Options):
    """A whole job."""

    config: str | None = option(
        None, "ours: a YAML file of these flags without their dashes; flags win over it", metavar="FILE"
    )
    multiple_validation_sets: bool = option(False, "evaluate each validation corpus on its own")
    distributed_timeout_minutes: PositiveFloat = option(
        10, "how long a step, an evaluation batch or a save may take before the job counts as hung"
    )
    data: DataOptions = group(DataOptions, "data")
    batch: BatchOptions = group(BatchOptions, "batch and length")
    layout: LayoutOptions = group(LayoutOptions, "layout")
    model: ModelOptions = group(ModelOptions, "model")
    translated: TranslatedModelOptions = group(TranslatedModelOptions, "model")
    optimizer: OptimizerOptions = group(OptimizerOptions, "optimizer")
    learning_rate: LearningRateOptions = group(LearningRateOptions, "learning rate")
    policy: PolicyOptions = group(PolicyOptions, "clipping and skipping")
    trainer: TrainerOptions = group(TrainerOptions, "run")
    always_true: AlwaysTrueOptions = group(AlwaysTrueOptions, "what holds with or without these flags")


def required(value: T | None, flag: str) -> T:
    """The value of an option that `plan` can do without, and that the work at hand cannot."""
    if value is None:
        raise ConfigError(f"{flag} must be given.")
    return value
