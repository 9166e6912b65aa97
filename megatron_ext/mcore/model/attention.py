"""The local back end's attention."""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import is_layer_window_attention
from torch.nn import functional

from megatron_ext.errors import ConfigError
from megatron_ext.mcore.model import varlen

_QUERIES_IN_A_BAND = 128  # it fixes the order of dropout's random draws: another value changes a resumed run's losses


def packed_params(ends: torch.Tensor, device: torch.device, rows: int = 1) -> PackedSeqParams:
    """Megatron's description of the documents of `rows` rows laid end to end, from their boundaries on the host."""
    lengths = ends.diff().tolist()
    ends_on_device = ends.to(device, torch.int32, non_blocking=True)
    params = PackedSeqParams(
        qkv_format="thd",
        cu_seqlens_q=ends_on_device,
        cu_seqlens_kv=ends_on_device,
        max_seqlen_q=max(lengths),
        max_seqlen_kv=max(lengths),
    )
    params.host_lengths = lengths  # saves each layer a synchronisation
    params.rows = rows  # for seq_aux_loss
    return params


def _document_lengths(params: PackedSeqParams) -> list[int]:
    lengths: list[int] | None = getattr(params, "host_lengths", None)
    if lengths:
        return lengths
    ends: torch.Tensor = params.cu_seqlens_q  # a user's own parameters have them on the device only
    return ends.diff().tolist()


class Attention(torch.nn.Module):
    """Causal attention through torch's fused kernels, with grouped queries and a sliding window. It has no weights.

    It takes the place of Megatron's `DotProductAttention`, and so accepts that class's arguments.
    """

    def __init__(
        self,
        config: TransformerConfig,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        layer_number: int = 1,
        **_: object,
    ) -> None:
        super().__init__()
        supported = {
            "softmax_type": "vanilla",
            "attn_logit_softcapping": None,
        }
        for option, value in supported.items():
            if getattr(config, option, value) != value:
                raise ConfigError(f"{option}={getattr(config, option)!r} needs Transformer Engine's attention.")
        if attention_dropout is None:
            attention_dropout = config.attention_dropout
        self.config = config
        self.scale = softmax_scale
        self.dropout: float = attention_dropout
        self.window: int | None = None  # how many keys before its own a query sees
        if is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number):
            self.window = config.window_size[0] if config.window_size[0] >= 0 else None

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: torch.Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: torch.Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
    ) -> torch.Tensor:
        """Inputs are [sequence, batch, heads, width], or without the batch axis when packed.

        `attention_mask` is True where a query may not look, or else under context parallelism the ends of
        the documents. The output is [sequence, batch, heads x width], likewise without the batch axis when packed.
        """
        if attention_bias is not None:
            raise ConfigError("an attention bias needs Transformer Engine's attention.")
        dropout = 0.0
        if self.training:
            dropout = self.dropout
        with self._random_stream(dropout):
            if self.config.context_parallel_size > 1:
                return varlen.attend_across_ranks(query, key, value, attention_mask, dropout, self.scale, self.window)
            if packed_seq_params is None:
                return self._attend(query, key, value, attention_mask, dropout)
            if query.is_cuda:
                lengths = _document_lengths(packed_seq_params)
                side = varlen.Side(packed_seq_params.cu_seqlens_q, lengths)
                return varlen.attend(query, key, value, side, side, dropout, self.scale, self.window).flatten(1)
            return self._attend_by_document(query, key, value, _document_lengths(packed_seq_params), dropout)

    def _random_stream(self, dropout: float) -> AbstractContextManager[None]:
        """Tensor-parallel ranks have other heads, so need other draws. Sequence parallelism sees to that itself."""
        if dropout and not self.config.sequence_parallel:
            own_stream: AbstractContextManager[None] = tensor_parallel.get_cuda_rng_tracker().fork()
            return own_stream
        return nullcontext()

    def _attend_by_document(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, lengths: list[int], dropout: float
    ) -> torch.Tensor:
        """Each document of a packed row becomes a batch of one."""
        queries = query[:, None].split(lengths)
        keys = key[:, None].split(lengths)
        values = value[:, None].split(lengths)
        outputs = [self._attend(q, k, v, None, dropout) for q, k, v in zip(queries, keys, values, strict=True)]
        return torch.cat(outputs).squeeze(1)

    def _attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, dropout: float
    ) -> torch.Tensor:
        if self.window is not None and len(key) > self.window + 1:
            if mask is None:
                return self._attend_in_window(query, key, value, dropout)
            mask = mask | torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril(-self.window - 1)
        if dropout and mask is None and not query.is_cuda:
            return _attend_in_bands(query, key, value, dropout, self.scale)
        heads_in_group = query.shape[2] // key.shape[2]
        if heads_in_group > 1 and query.is_cuda and (mask is not None or query.dtype == torch.float32):
            # Only CUDA's flash kernel takes grouped queries, and it takes neither a mask nor fp32. With a copy of the
            # keys and values for each head, torch has another fused kernel, and need not build the full score matrix.
            key = key.repeat_interleave(heads_in_group, 2)
            value = value.repeat_interleave(heads_in_group, 2)
        may_look = None
        if mask is not None:
            may_look = ~mask
        output = functional.scaled_dot_product_attention(
            query.permute(1, 2, 0, 3),  # [batch, heads, sequence, width]
            key.permute(1, 2, 0, 3),
            value.permute(1, 2, 0, 3),
            attn_mask=may_look,
            dropout_p=dropout,
            is_causal=mask is None,
            scale=self.scale,
            enable_gqa=query.shape[2] > key.shape[2],
        )
        return output.permute(2, 0, 1, 3).flatten(2)

    def _attend_in_window(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float
    ) -> torch.Tensor:
        """Only the kernels for documents take a window, so each row becomes a document."""
        length, rows = query.shape[:2]
        side = varlen.Side.of([length] * rows, query.device)
        query, key, value = (each.transpose(0, 1).flatten(0, 1) for each in (query, key, value))
        output = varlen.attend(query, key, value, side, side, dropout, self.scale, self.window)
        return output.reshape(rows, length, -1).transpose(0, 1).contiguous()


@functools.cache
def with_documents(attention_class: type[torch.nn.Module]) -> type[torch.nn.Module]:
    """Transformer Engine's attention, with ours for packed rows under context parallelism.

    Its own would need every document padded to a multiple of twice the context-parallel size.
    """

    class AttentionWithDocuments(attention_class):  # type: ignore[valid-type,misc]
        def __init__(self, config: TransformerConfig, *args: Any, **kwargs: Any) -> None:
            super().__init__(config, *args, **kwargs)
            self._make_ours = functools.partial(
                Attention, config, softmax_scale=kwargs.get("softmax_scale"), layer_number=kwargs.get("layer_number", 1)
            )

        def forward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
            query, key, value, mask = args[:4]
            if varlen.is_document_ends(mask):
                return self._make_ours().train(self.training).forward(query, key, value, mask)
            output: torch.Tensor = super().forward(*args, **kwargs)
            return output

    return AttentionWithDocuments


def _attend_in_bands(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dropout: float, scale: float | None
) -> torch.Tensor:
    """Causal attention with dropout on the CPU, for one band of consecutive queries at a time.

    torch's fused CPU kernel has no dropout. Its fallback scores every query against every key, although the causal mask
    hides half of them, and takes several times the time and the memory. A band needs only the keys up to its own end.
    """
    if not scale:
        scale = query.shape[3] ** -0.5
    groups = key.shape[2]
    query = (query * scale).unflatten(2, (groups, -1)).permute(1, 2, 0, 3, 4)  # [batch, group, sequence, head, width]
    key = key.permute(1, 2, 3, 0).contiguous()  # [batch, group, width, sequence]
    value = value.permute(1, 2, 0, 3).contiguous()  # [batch, group, sequence, width]
    outputs = []
    for number, band in enumerate(query.split(_QUERIES_IN_A_BAND, 2)):
        outputs.append(_attend_one_band(band, number * _QUERIES_IN_A_BAND, key, value, dropout))
    return torch.cat(outputs, 2).permute(2, 0, 1, 3, 4).flatten(2)


def _attend_one_band(
    band: torch.Tensor, start: int, key: torch.Tensor, value: torch.Tensor, dropout: float
) -> torch.Tensor:
    """The queries from position `start` on. A group's heads share its keys, so they go in as further rows."""
    queries, heads = band.shape[2:4]
    stop = start + queries
    query_positions = torch.arange(start, stop).repeat_interleave(heads)
    is_future = torch.arange(stop) > query_positions[:, None]
    scores = band.flatten(2, 3) @ key[..., :stop]
    scores = scores.masked_fill(is_future, -torch.inf)
    weights, _ = torch.native_dropout(scores.softmax(-1, torch.float32), dropout, True)
    output: torch.Tensor = weights.to(value.dtype) @ value[:, :, :stop]
    return torch.unflatten(output, 2, (queries, heads))
