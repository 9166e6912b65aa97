"""Runs a pickled function with Transformer Engine's real modules, parameters and optimizer, on one rank.

Without a GPU, torch takes the place of its CUDA kernels, and all its Python code around them still runs.
"""

import contextlib
import sys
from pathlib import Path
from types import SimpleNamespace

import cloudpickle
import torch
from torch.nn import functional

E4M3 = torch.float8_e4m3fn


def pretend_to_have_a_gpu():
    from megatron_ext.mcore.runtime import cpu, groups

    cpu.enable()
    groups._use_gpu = lambda: cpu.CPU
    card = SimpleNamespace(name="H100", major=9, minor=0, total_memory=0, multi_processor_count=1)
    torch.cuda.get_device_properties = lambda *_: card
    torch.cuda.get_device_capability = lambda *_: (card.major, card.minor)
    torch.cuda.is_available = lambda: sys._getframe(1).f_globals["__name__"].startswith("transformer_engine")
    for name, module in list(sys.modules.items()):
        if name.startswith("transformer_engine") and "canonicalize_device" in vars(module):
            module.canonicalize_device = lambda _: cpu.CPU


def replace_layers(te):
    from megatron.core.models.common.embeddings import rope_utils
    from megatron.core.transformer.moe import moe_utils

    def normalize(hidden, weight, bias, eps):
        if bias is None:
            return functional.rms_norm(hidden, weight.shape, weight, eps)
        return functional.layer_norm(hidden, weight.shape, weight, bias, eps)

    def linear(layer, hidden, **_):
        if hasattr(layer, "layer_norm_weight"):
            hidden = normalize(hidden, layer.layer_norm_weight, layer.layer_norm_bias, layer.eps)
        output = functional.linear(hidden, layer.weight, layer.bias if layer.apply_bias else None)
        return (output, layer.bias) if layer.return_bias else output

    def experts(layer, rows, counts, *_, **__):
        groups = rows.split([int(each) for each in counts])
        return torch.cat([group @ getattr(layer, f"weight{number}").T for number, group in enumerate(groups)])

    def attention(layer, *heads, **_):
        inputs = [each.movedim(0, 2) for each in heads[:3]]
        scale = layer.unfused_attention.softmax_scale
        output = functional.scaled_dot_product_attention(*inputs, is_causal=True, scale=scale, enable_gqa=True)
        return output.movedim(2, 0).flatten(2)

    te.Linear.forward = te.LayerNormLinear.forward = linear
    te.GroupedLinear.forward = experts
    te.DotProductAttention.forward = attention
    for kind in (te.RMSNorm, te.LayerNorm):
        kind.forward = lambda norm, hidden: normalize(hidden, norm.weight, getattr(norm, "bias", None), norm.eps)
    te.RMSNorm.reset_parameters = lambda norm, *_: torch.nn.init.ones_(norm.weight)
    rope_utils.fused_apply_rotary_pos_emb = lambda heads, angles, **_: rope_utils._apply_rotary_pos_emb_bshd(
        heads, angles
    )
    moe_utils.te_general_gemm = None


def replace_optimizer(extension):
    from megatron_ext.kernels import adam

    def update(_chunk, _flag, lists, lr, beta1, beta2, eps, step, _mode, _correction, decay):
        for gradient, weight, mean, square, *main in zip(*lists, strict=True):
            trained = main[0] if main else weight
            settings = adam.Settings(step, lr, (beta1, beta2), eps, decay, True, 1)
            adam.update.plain([trained.data], [gradient.float()], [mean], [square], settings)
            weight.data.copy_(trained)

    extension.multi_tensor_adam = update


def replace_fp8(extension):
    from megatron.core.distributed import param_and_grad_buffer as buffers
    from megatron.core.optimizer import distrib_optimizer
    from transformer_engine.pytorch.tensor.float8_tensor import Float8Tensor

    from megatron_ext.kernels import fp8

    def allocate(quantizer, shape, dtype, *_):
        parts = {"data": torch.zeros(shape, dtype=torch.uint8), "fp8_scale_inv": torch.ones(1), "device": "cpu"}
        return Float8Tensor(shape=shape, dtype=dtype, fp8_dtype=quantizer.dtype, quantizer=quantizer, **parts)

    def quantize(matrix, quantizer, target=None, *_):
        target = allocate(quantizer, list(matrix.shape), matrix.dtype) if target is None else target
        values, scale = fp8.cast(matrix, E4M3)[0]
        target._data.view(E4M3).copy_(values)
        target._scale_inv.fill_(scale)
        return target

    def quantize_all(weights, mains, *_, **__):
        for weight, main in zip(weights, mains, strict=True):
            quantize(main.view(weight.shape), None, weight)

    extension.create_empty_quantized_tensor, extension.quantize = allocate, quantize
    extension.dequantize = lambda small, _: (small._data.view(E4M3).float() * small._scale_inv).to(small._dtype)
    extension.fp8_transpose = lambda data, *_, **__: data.T.contiguous()
    distrib_optimizer.quantize_param_shard = quantize_all
    # One rank has nothing to exchange, and gloo cannot gather buffers of two types in one call.
    buffers._coalescing_manager = lambda *_, **__: contextlib.nullcontext(SimpleNamespace(wait=lambda: None))
    buffers.dist_all_gather_func = buffers.dist_reduce_scatter_func = lambda *_, **__: None


if __name__ == "__main__":
    import megatron_ext.mcore

    if megatron_ext.mcore.BROKEN_TRANSFORMER_ENGINE:
        sys.exit(megatron_ext.mcore.BROKEN_TRANSFORMER_ENGINE)
    if not torch.cuda.is_available():
        import transformer_engine.pytorch
        import transformer_engine_torch

        pretend_to_have_a_gpu()
        replace_layers(transformer_engine.pytorch)
        replace_optimizer(transformer_engine_torch)
        replace_fp8(transformer_engine_torch)
    exchange = Path(sys.argv[1])
    exchange.write_bytes(cloudpickle.dumps(cloudpickle.loads(exchange.read_bytes())()))
