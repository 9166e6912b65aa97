"""Giving a model that is already built another rope base, for a stage with a longer context."""

from collections.abc import Mapping

from megatron.core.models.common.embeddings import RotaryEmbedding

from megatron_ext.errors import ConfigError, whole
from megatron_ext.mcore.model.chunks import Chunk, unwrap


class RopeStages:
    """The base for each sequence length. Any other length has the one that the model was built with."""

    def __init__(self, chunks: list[Chunk], bases: Mapping[int, int]) -> None:
        self._models = [unwrap(chunk) for chunk in chunks]
        self._bases = {length: whole("a stage's rope base", base) for length, base in bases.items()}
        if not bases:
            return
        model = self._models[0]
        if type(getattr(model, "rotary_pos_emb", None)) is not RotaryEmbedding or not hasattr(model, "rotary_scaling"):
            raise ConfigError(
                "a rope base for a stage needs a model from build_gpt with rope, and no latent attention."
            )
        if getattr(model.config, "cuda_graph_impl", "none") != "none":
            raise ConfigError(
                "CUDA graphs would keep the first rope base. Go without them, or resume with the new base."
            )
        self._built_with = model.rotary_base

    def select(self, seq_length: int) -> None:
        if not self._bases:
            return
        base = self._bases.get(seq_length, self._built_with)
        for model in self._models:
            if model.rotary_base != base:
                model.rotary_base = base
                model.rotary_pos_emb = RotaryEmbedding(  # a new one, as the old one has cached its tables
                    kv_channels=model.config.kv_channels,
                    rotary_percent=model.rotary_percent,
                    rotary_interleaved=model.config.rotary_interleaved,
                    rotary_base=base,
                    rope_scaling=bool(model.rotary_scaling),
                    rope_scaling_factor=model.rotary_scaling or None,
                    use_cpu_initialization=model.config.use_cpu_initialization,
                    cp_group=model.rotary_pos_emb.cp_group,
                )
