"""The options with which `export` and `evaluate` pick a checkpoint, and complete what it records."""

import json
from dataclasses import dataclass
from typing import Any

from megatron_ext.job.model_options import Width
from megatron_ext.options import NonNegativeInt, Options, option


@dataclass(frozen=True, kw_only=True)
class SavedOptions(Options):
    """Old checkpoints and those of Megatron's own loop do not record every setting of a model."""

    step: NonNegativeInt | None = option(None, "which checkpoint (default: the newest)")
    vocab_size: Width | None = option(None, "the vocabulary before padding, if the checkpoint does not record it")
    setting: tuple[tuple[str, str], ...] = option(
        (),
        "another setting that it does not record, as in layernorm_epsilon 1e-6; may be repeated",
        metavar=("NAME", "VALUE"),
    )

    def settings(self) -> dict[str, Any]:
        """For `SavedModel.completed`."""
        settings = {name.lstrip("-").replace("-", "_"): _value(text) for name, text in self.setting}
        if self.vocab_size:
            settings["unpadded_vocab_size"] = self.vocab_size
        return settings


def _value(text: str) -> object:
    """JSON, in any letter case, or else a word."""
    try:
        return json.loads(text.lower())
    except ValueError:
        return text
