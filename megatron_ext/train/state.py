"""`TrainingState`: everything that a step changes, and so everything that a checkpoint holds."""

from collections.abc import Mapping
from dataclasses import dataclass

from megatron_ext.mcore.model.chunks import Chunk
from megatron_ext.mcore.optim.optimizer import MegatronOptimizer
from megatron_ext.step.policy import StepPolicy


@dataclass
class TrainingState:
    """There is no random state, as each step seeds its own, and no loader state beyond `consumed_samples`.

    Attributes:
        chunks: This rank's part of the model.
        optimizers: The optimizers by name.
        policies: Each optimizer's rules for clipping and skipping, with their memory of recent steps.
        step: The last step that has ended.
        consumed_samples: The samples of the steps up to there.
    """

    chunks: list[Chunk]
    optimizers: Mapping[str, MegatronOptimizer]
    policies: Mapping[str, StepPolicy]
    step: int = 0
    consumed_samples: int = 0
