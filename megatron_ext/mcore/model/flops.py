"""The arithmetic of a training step, counted as Megatron counts it, and what a GPU could do at best."""

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig

from megatron_ext.mcore.model.chunks import Chunk, unwrap

# Dense 16-bit TFLOP/s from NVIDIA's data sheets. The first entry whose words are all in a device's name counts.
_PEAK_TFLOPS = {
    "GB300": 2500,
    "GB200": 2500,
    "B300": 2250,
    "B200": 2250,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "H800": 989,
    "A100": 312,
    "A800": 312,
    "L40S": 362,
    "V100": 125,
}


def flops_per_token(chunk: Chunk, seq_length: float) -> float | None:
    """Forward and backward are 3 x 2 for each multiply-add, and causal attention counts half. None for other models."""
    model = unwrap(chunk)
    if not isinstance(model, GPTModel):
        return None
    config = model.config
    width = config.hidden_size
    has_experts = _layers_with_experts(config)
    predicting = config.mtp_num_layers or 0
    has_experts += has_experts[-1:] * predicting
    multiply_adds = sum(_attention(config, seq_length) + _mlp(config, each) for each in has_experts)
    multiply_adds += (1 + predicting) * width * model.vocab_size + predicting * 2 * width * width
    return float(6 * multiply_adds)


def peak_tflops(device: torch.device) -> float | None:
    """None for a device that is not known."""
    if device.type != "cuda":
        return None
    name = torch.cuda.get_device_name(device)
    return next((peak for words, peak in _PEAK_TFLOPS.items() if all(word in name for word in words.split())), None)


def _layers_with_experts(config: TransformerConfig) -> list[bool]:
    if not config.num_moe_experts:
        return [False] * config.num_layers
    if isinstance(config.moe_layer_freq, int):
        return [number % config.moe_layer_freq == 0 for number in range(config.num_layers)]
    return list(map(bool, config.moe_layer_freq))


def _attention(config: TransformerConfig, seq_length: float) -> float:
    width = config.hidden_size
    heads = config.num_attention_heads
    if config.multi_latent_attention:
        key_width = config.qk_head_dim + config.qk_pos_emb_head_dim
        value_width = config.v_head_dim
        queries = width * heads * key_width
        if config.q_lora_rank:
            queries = config.q_lora_rank * (width + heads * key_width)
        keys_and_values = config.kv_lora_rank * (width + heads * (config.qk_head_dim + value_width))
        keys_and_values += width * config.qk_pos_emb_head_dim
    else:
        key_width = value_width = config.kv_channels
        queries = width * heads * key_width * (2 if config.attention_output_gate else 1)
        keys_and_values = 2 * width * config.num_query_groups * key_width
    scores_and_sums = seq_length * heads * (key_width + value_width) / 2
    return float(queries + keys_and_values + scores_and_sums + heads * value_width * width)


def _mlp(config: TransformerConfig, has_experts: bool) -> float:
    matrices = 3 if config.gated_linear_unit else 2
    width = config.hidden_size
    if not has_experts:
        return float(matrices * width * config.ffn_hidden_size)
    shared = matrices * width * (config.moe_shared_expert_intermediate_size or 0)
    routed = matrices * (config.moe_latent_size or width) * config.moe_ffn_hidden_size * config.moe_router_topk
    return float(shared + routed + 2 * width * (config.moe_latent_size or 0))
