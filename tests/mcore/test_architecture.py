import msgspec
import numpy as np

import megatron_ext as mx
from megatron_ext.runfolder.architecture import Architecture
from megatron_ext.testing import run_on_ranks
from tests.mcore.oracle import MODEL

MOE = MODEL | {"num_layers": 2, "num_moe_experts": 4, "position_embedding_type": "rope"}
ANOTHER_FUNCTION = {
    "moe_router_load_balancing_type": "sinkhorn",
    "moe_router_topk_scaling_factor": 2.5,
    "apply_residual_connection_post_layernorm": True,
    "softmax_scale": 0.5,
    "no_rope_freq": 2,
    "rotary_base": np.float64(5e5),
    "num_attention_heads": 1,
}
THE_SAME_FUNCTION = [
    {"bf16": True, "hidden_dropout": 0.3, "init_method_std": 1.0, "use_distributed_optimizer": True},
    {"moe_router_load_balancing_type": "seq_aux_loss", "moe_aux_loss_coeff": 0.1, "moe_z_loss_coeff": 0.1},
    {"recompute_granularity": "selective", "moe_token_dispatcher_type": "allgather", "calculate_per_token_loss": True},
    {"max_position_embeddings": 4096, "vocab_size": 101},
]


def stored(layout, changes):
    from megatron_ext.mcore.model.architecture import architecture_of

    model = mx.build_gpt(mx.initialize(layout), **MOE | changes)
    return msgspec.json.decode(msgspec.json.encode(architecture_of(model[0])), type=Architecture)


def test_it_tells_functions_apart_and_nothing_else():
    def differences():
        base = stored(mx.Layout(), {})
        found = {}
        for name, value in ANOTHER_FUNCTION.items():
            found[name] = [each.name for each in base.differences(stored(mx.Layout(), {name: value}))]
        others = [stored(mx.Layout(), changes) for changes in THE_SAME_FUNCTION]
        layouts = [mx.Layout(tensor=2, sequence_parallel=True), mx.Layout(pipeline=2), mx.Layout(expert=2)]
        others += [stored(layout, {}) for layout in layouts]
        return base.further_settings, found, [list(base.differences(other)) for other in others]

    further_settings, found, none_expected = run_on_ranks(differences, 2)[1]
    assert further_settings == {}, "or a checkpoint would not resume on another version of Megatron"
    assert [name for name, differing in found.items() if name not in differing] == []
    assert none_expected == [[]] * 7
