"""The local back end's attention and norms."""

import contextlib
import functools
import importlib
import itertools
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from torch.nn import functional

from megatron_ext import installs
from megatron_ext.errors import ConfigError

_BAND = 128


def packed_params(ends: torch.Tensor, device: torch.device) -> PackedSeqParams:
    """Megatron's description of documents laid end to end, from their boundaries on the host."""
    lengths, on_device = ends.diff().tolist(), ends.to(device, torch.int32, non_blocking=True)
    params = PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=on_device,
        cu_seqlens_kv=on_device,
        max_seqlen_q=max(lengths),
        max_seqlen_kv=max(lengths),
    )
    params.host_lengths = lengths  # saves each layer a synchronisation
    return params


class Attention(torch.nn.Module):
    """Causal attention through torch's fused kernels, with grouped queries. It has no weights."""

    def __init__(
        self, config: Any, attention_dropout: float | None = None, softmax_scale: float | None = None, **_: Any
    ) -> None:
        super().__init__()
        for option, usual in (("window_size", None), ("softmax_type", "vanilla"), ("context_parallel_size", 1)):
            if getattr(config, option) != usual:
                raise ConfigError(f"{option}={getattr(config, option)!r} needs Transformer Engine's attention.")
        self.config, self.scale = config, softmax_scale
        self.dropout = config.attention_dropout if attention_dropout is None else attention_dropout

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        attn_mask_type: Any = None,
        attention_bias: torch.Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> torch.Tensor:
        """Inputs are [sequence, batch, heads, width], or without the batch axis when packed."""
        if attention_bias is not None:
            raise ConfigError("an attention bias needs Transformer Engine's attention.")
        dropout = self.dropout if self.training else 0.0
        own_stream = dropout and not self.config.sequence_parallel  # each tensor-parallel rank has other heads
        with tensor_parallel.get_cuda_rng_tracker().fork() if own_stream else contextlib.nullcontext():
            if packed_seq_params is None:
                return self._attend(query, key, value, attention_mask, dropout)
            lengths = getattr(packed_seq_params, "host_lengths", None) or packed_seq_params.cu_seqlens_q.diff().tolist()
            documents = zip(*(each[:, None].split(lengths) for each in (query, key, value)), strict=True)
            return torch.cat([self._attend(*document, None, dropout) for document in documents])  # type: ignore[call-arg]

    def _attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, dropout: float
    ) -> torch.Tensor:
        if dropout and mask is None and not query.is_cuda:
            return _attend_in_bands(query, key, value, dropout, self.scale or query.shape[3] ** -0.5)
        repeats = query.shape[2] // key.shape[2]
        if repeats > 1 and query.is_cuda and (mask is not None or query.dtype == torch.float32):
            # Only CUDA's flash kernel takes grouped queries, and otherwise torch would build the full score matrix.
            key, value, repeats = key.repeat_interleave(repeats, 2), value.repeat_interleave(repeats, 2), 1
        output = functional.scaled_dot_product_attention(
            query.permute(1, 2, 0, 3),
            key.permute(1, 2, 0, 3),
            value.permute(1, 2, 0, 3),
            attn_mask=None if mask is None else ~mask,
            dropout_p=dropout,
            is_causal=mask is None,
            scale=self.scale,
            enable_gqa=repeats > 1,
        )
        return output.permute(2, 0, 1, 3).flatten(2)


def _attend_in_bands(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float, scale: float
) -> torch.Tensor:
    """torch's fused CPU kernel has no dropout, and its fallback scores the masked half too. Bands skip that."""
    query = (
        (query * scale).unflatten(2, (key.shape[2], -1)).permute(1, 2, 0, 3, 4)
    )  # [batch, group, sequence, head, width]
    key, value = key.permute(1, 2, 3, 0).contiguous(), value.permute(1, 2, 0, 3).contiguous()
    outputs = []
    for start, band in zip(itertools.count(0, _BAND), query.split(_BAND, 2)):
        rows, heads = band.shape[2:4]
        future = torch.arange(start + rows) > torch.arange(start, start + rows).repeat_interleave(heads)[:, None]
        scores = (band.flatten(2, 3) @ key[..., : start + rows]).masked_fill(future, -torch.inf)
        weights = torch.native_dropout(scores.softmax(-1, torch.float32), dropout, True)[0].to(value.dtype)
        outputs.append((weights @ value[:, :, : start + rows]).unflatten(2, (rows, heads)))
    return torch.cat(outputs, 2).permute(2, 0, 1, 3, 4).flatten(2)


@functools.cache
def apex_norms() -> Any:
    """Apex's normalization module, if its CUDA extension was built."""
    if not installs.has_nvidia_apex():
        return None
    try:
        importlib.import_module("fused_layer_norm_cuda")
        return importlib.import_module("apex.normalization")
    except ImportError:
        return None


class Norm:
    """Builds a LayerNorm or RMSNorm, marked so that Megatron sums its gradients under sequence parallelism."""

    def __new__(cls, config: Any, hidden_size: int, eps: float = 1e-5, **_: Any) -> Any:
        if config.layernorm_zero_centered_gamma or config.normalization not in ("LayerNorm", "RMSNorm"):
            raise ConfigError("the local back end has LayerNorm and RMSNorm, without a zero-centred gamma.")
        apex = apex_norms()
        kind = getattr(apex, "Fused" + config.normalization) if apex else getattr(torch.nn, config.normalization)
        norm = kind(hidden_size, eps=eps).to(config.params_dtype)
        for parameter in norm.parameters():
            parameter.sequence_parallel = config.sequence_parallel
        return norm
