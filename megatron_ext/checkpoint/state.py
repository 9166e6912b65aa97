"""`TrainingState`: everything that a step changes, and so everything that a checkpoint holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from megatron_ext.corpus.sidecar import TokenizerRecord
from megatron_ext.mcore.model.chunks import Chunk
from megatron_ext.mcore.model.rope import RopeStages
from megatron_ext.mcore.optim.optimizer import MegatronOptimizer
from megatron_ext.runfolder.health import Health
from megatron_ext.runfolder.manifest import DEFAULTS, Origin, Rates
from megatron_ext.step.policy import PolicyState, StepPolicy


@dataclass
class TrainingState:
    """There is no random state, as each step seeds its own, and no loader state beyond `consumed_samples`.

    Attributes:
        chunks: This rank's part of the model.
        optimizers: The optimizers by name.
        policies: Each optimizer's rules for clipping and skipping, with their memory of recent steps.
        rope: The model's rope base at each sequence length.
        step: The last step that has ended.
        consumed_samples: The samples of the steps up to there.
        health: What the steps so far have shown of the weights.
        rates: Each optimizer's schedule.
        origin: The Hugging Face model that the weights descend from.
        taken_over: Whether they descend from a run of Megatron's own loop.
        tokenizer: That of all the data that they were trained on, if it is known.
        defaults: The generation of defaults that the run began with.
    """

    chunks: list[Chunk]
    optimizers: Mapping[str, MegatronOptimizer]
    policies: Mapping[str, StepPolicy]
    rope: RopeStages
    step: int = 0
    consumed_samples: int = 0
    health: Health = field(default_factory=Health)
    rates: dict[str, Rates] = field(default_factory=dict)
    origin: Origin | None = None
    taken_over: bool = False
    tokenizer: TokenizerRecord | None = None
    defaults: int = DEFAULTS

    def load_policies(self, stored: Mapping[str, PolicyState]) -> None:
        """Each policy takes the memory that is stored under its name, if there is any."""
        for name in self.policies.keys() & stored.keys():
            self.policies[name].load_state_dict(stored[name])
