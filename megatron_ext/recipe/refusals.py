"""Megatron's flags that the recipe cannot honour, and why. The manual's list is made from this one."""

import re

WAY_OUT = "Leave them out, or run Megatron's own script with `megatron-ext launch --stock`."

# For each reason, patterns of flags without their dashes. The first that matches counts.
REASONS = {
    "the Trainer wraps a model in Megatron's DDP, not in FSDP": (
        ".*fsdp.* .*sharding-strategy .*hsdp (use-)?nccl-ub keep-fp8-transpose-cache disable-symmetric-registration "
        "suggested-communication-unit-size overlap-outer-communication (no-)?gradient-reduce-div-fusion "
        "preserve-fp32-weights init-model-with-meta-device"
    ),
    "Megatron's own loop captures CUDA graphs": (
        ".*cuda-graph.* (use-)?te-rng-tracker moe-paged-stash.* moe-expert-rank-capacity-factor"
    ),
    "offloading needs Megatron's own loop and checkpoints": ".*offload.* (no-)?pin-cpu-.* overlap-cpu-optimizer-.*",
    "these overlaps need Megatron's own forward step and optimizer step": (
        "overlap-moe-expert-parallel-comm delay-wgrad-compute ep-overlap-.* overlap-dispatch-backward-.* "
        "high-priority-a2a-comm-stream overlap-param-gather-with-optimizer-step reuse-grad-buf-.* "
        "tp-comm-overlap-cfg"
    ),
    "checkpoints are always Megatron's torch_dist, whole, and written in one way": (
        "ckpt-.* .*-ckpt-.* dist-ckpt-.* non-persistent-.* async-.* replication.* no-save-optim "
        "use-(mp-args-from-)?checkpoint-args pretrained-checkpoint moe-use-upcycling"
    ),
    "the recipe builds transformers with attention and MLPs or experts, and no other layers": (
        ".*mamba.* .*hybrid-(model|.*pattern) experimental-attention-variant (dsa|csa|gdn|gdp|linear|mrope)-.* "
        "(use-)?mup.* .*mhc.* wide-residual.* residual-stream-.* hetere?ogen.* moe-shortcut-.* .*hash-(layers|moe.*) "
        "output-projection-.* mtp-hsm freeze-.* spec yarn-.*"
    ),
    "fp4 and custom quantization need parts that only Megatron's own scripts add": (
        ".*fp4.* .*kitchen.* .*quantizer-factory quant-recipe te-precision-config-file fp8-recipe(-attrs)?"
    ),
    "the Trainer's step does not do this": (
        "qk-clip.* log-max-attention-logit moe-per-layer-logging grad-norm-skip-threshold embedding-min-norm "
        "moe-router-(quantile|qb)-.* moe-virtual-expert-load-balance timing-log-.*"
    ),
    "the recipe has Adam, SGD, and Muon without the distributed optimizer": (
        "optimizer (lion|soap|adaptive-muon)-.* .*layer-wise.* muon-scalar-optimizer"
    ),
    "a Layout has no such split": (
        ".*gtp-.* .*-num-(weight|sequence)-shards .*(hierarchical|hybrid|dynamic)-context-parallel.* cp-comm-type "
        ".*-cp-(mode|layout) max-seq.* sequence-packing-.* pad-packed-.* expert-num-distributed-optimizer-instances "
        "pipeline-model-parallel-comm-backend"
    ),
    "we build the model's first weights ourselves": "(no|perform)-initialization use-cpu-initialization",
    "Megatron's machinery for faults and reruns is not used": (
        "error-injection-.* rerun-mode fault-injector-.* inprocess-.* .*ft-package check-for-.* .*straggler.*"
    ),
    "our datasets have no such samples": "fim-.* sft.* .*varlen.* dataloader-type eval-micro-batch-size",
    "it is for inference or reinforcement learning": (
        ".*inference.* .*rl-.* grpo-.* flash-decode cache-mla-latents .*-for-prefill symmetric-ar-type "
        "batch-invariant-.* moe-ep-invariant-combine moe-enable-routing-replay"
    ),
}
_PATTERNS = {reason: re.compile("|".join(patterns.split())) for reason, patterns in REASONS.items()}


def reason_for(flag: str) -> str | None:
    """Why the recipe lacks a flag of Megatron's, or lacks some of its values. None if the flag is none of those."""
    return next((reason for reason, pattern in _PATTERNS.items() if pattern.fullmatch(flag.removeprefix("--"))), None)
