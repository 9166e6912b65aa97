"""Options for the fields of the installed Megatron's configuration classes.

They are read from its source, since to import it takes seconds, and `plan` and the launcher do without torch. A field
gets no option here if the recipe declares one itself, derives it, or refuses it.
"""

import ast
import dataclasses
import importlib.util
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from megatron_ext.options import NonNegativeInt, Options, option
from megatron_ext.recipe import refusals

MODEL_CLASSES = {
    "model_parallel_config.py": ("ModelParallelConfig",),
    "transformer/transformer_config.py": ("TransformerConfig", "MLATransformerConfig"),
}
OPTIMIZER_CLASSES = {"optimizer/optimizer_config.py": ("OptimizerConfig",)}
DDP_CLASSES = {"distributed/distributed_data_parallel_config.py": ("DistributedDataParallelConfig",)}

LAYER_PATTERNS = ("moe_layer_freq", "no_rope_freq", "window_attn_skip_freq")
"""These take a number or a list expression, which stays text until `settings` reads it."""

# The fields that follow from other options, or that Megatron's own flags leave out as internal.
_DERIVED = re.compile(
    r"_.*|.*_func|timers|.*init_method|(params|pipeline|autocast)_dtype|enable_autocast|gated_linear_unit|fp8_param"
    r"|virtual_pipeline_model_parallel_size|variable_seq_lengths|deallocate_pipeline_outputs|batch_p2p_comm"
    r"|bias_activation_fusion|grad_reduce_in_fp32|check_for_nan_in_grad|barrier_with_L1_time|transformer_impl"
    r"|add_bias_linear|masked_softmax_fusion|persist_layer_norm|gradient_accumulation_fusion|mtp_standalone"
    r"|async_tensor_model_parallel_allreduce|moe_extended_tp|moe_token_dropping|moe_router_topk_limited_devices"
    r"|num_microbatches_with_partial_activation_checkpoints|use_layer_wise_distributed_optimizer"
)
# Megatron's flags, where they are not the field's name. That of a switch which is on by default turns it off.
_FLAGS = {
    "apply_rope_fusion": "--no-rope-fusion",
    "average_in_collective": "--ddp-average-in-collective",
    "bucket_size": "--ddp-bucket-size",
    "layernorm_zero_centered_gamma": "--apply-layernorm-1p",
    "microbatch_group_size_per_vp_stage": "--microbatch-group-size-per-virtual-pipeline-stage",
    "muon_concurrent_groups": "--muon-no-concurrent-groups",
    "muon_split_qkv": "--muon-no-split-qkv",
    "num_buckets": "--ddp-num-buckets",
    "num_layers_in_first_pipeline_stage": "--decoder-first-pipeline-num-layers",
    "num_layers_in_last_pipeline_stage": "--decoder-last-pipeline-num-layers",
    "overlap_p2p_comm": "--no-overlap-p2p-communication",
    "overlap_p2p_comm_warmup_flush": "--overlap-p2p-communication-warmup-flush",
    "pad_buckets_for_high_nccl_busbw": "--ddp-pad-buckets-for-high-nccl-busbw",
    "param_name_patterns_for_fp32_local_accumulation": "--ddp-param-name-patterns-for-fp32-local-accumulation",
    "reduce_scatter_with_fp32_accumulation": "--ddp-reduce-scatter-with-fp32-accumulation",
}
_DTYPE = Literal["fp32", "bf16", "fp16", "fp8"]
# The types of the flags whose fields have no plain one.
_TYPES: dict[str, object] = {
    **dict.fromkeys((*LAYER_PATTERNS, "window_size", "pipeline_model_parallel_layout"), str),
    **dict.fromkeys(("main_grads_dtype", "main_params_dtype", "exp_avg_dtype", "exp_avg_sq_dtype"), _DTYPE),
    "attention_backend": Literal["flash", "fused", "unfused", "auto"],
    "cp_comm_type": tuple[Literal["p2p", "all_gather", "a2a"], ...],
}
_PLAIN_TYPES: dict[str, object] = {"bool": bool, "int": NonNegativeInt, "float": float, "str": str}


class Field(NamedTuple):
    """A field as it stands in the source."""

    owner: str
    name: str
    annotation: ast.expr
    doc: str


def fields_of(classes: Mapping[str, tuple[str, ...]]) -> Iterator[Field]:
    """Nothing if Megatron is not installed."""
    spec = importlib.util.find_spec("megatron")
    roots = [Path(each, "core") for each in (spec and spec.submodule_search_locations) or ()]
    for file, names in classes.items():
        path = next((root / file for root in roots if (root / file).exists()), None)
        if path is None:
            continue
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.ClassDef) and node.name in names:
                for line, following in itertools.pairwise([*node.body, ast.Pass()]):
                    if isinstance(line, ast.AnnAssign) and isinstance(line.target, ast.Name):
                        yield Field(node.name, line.target.id, line.annotation, _text_of(following))


def options_class(name: str, classes: Mapping[str, tuple[str, ...]], declared: Collection[str]) -> type[Options]:
    """An option for each field but those that are `declared`. None, the default of all, leaves the field alone."""
    members: dict[str, tuple[str, Any, Any]] = {}
    for field in fields_of(classes):
        own_name = "--" + field.name.replace("_", "-")
        is_refused = field.name not in _TYPES and refusals.reason_for(own_name)
        if field.name in declared or _DERIVED.fullmatch(field.name) or is_refused:
            continue
        kind: Any = _TYPES.get(field.name) or _type_of(field.annotation)
        if kind is not None:
            members[field.name] = (field.name, kind | None, _option_for(field, own_name, kind is bool))
    return dataclasses.make_dataclass(name, members.values(), bases=(Options,), frozen=True, kw_only=True)


def _option_for(field: Field, own_name: str, is_switch: bool) -> object:
    summary = re.split(r"(?<=[a-z)]{2})\.\s", field.doc + " ")[0].strip()
    help = f"{field.owner}.{field.name}: {summary}".removesuffix(": ")
    flag = _FLAGS.get(field.name, own_name)
    if not is_switch:
        return option(None, help, flag=flag)
    if "-no-" in flag:
        return option(None, help, off=(flag,))
    return option(None, help, flag=flag, off=(f"--no-{flag[2:]}", f"--disable-{flag[2:]}"))


def _text_of(statement: ast.stmt) -> str:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
        return " ".join(str(statement.value.value).split())
    return ""


def _type_of(annotation: ast.expr) -> object:
    """None for a type that no flag can give."""
    text = re.sub(r"^Optional\[(.*)\]$|^(.*) \| None$", lambda match: match[1] or match[2], ast.unparse(annotation))
    if match := re.fullmatch(r"(?:[Ll]ist|[Tt]uple)\[(int|str)(, \.\.\.)?\]", text):
        return tuple[_PLAIN_TYPES[match[1]], ...]  # type: ignore[valid-type]
    if match := re.fullmatch(r"Literal\[([^][]*)\]", text):
        choices = tuple(each for each in ast.literal_eval(f"[{match[1]}]") if each is not None)
        return Literal[choices] if all(isinstance(each, str) for each in choices) else NonNegativeInt
    return _PLAIN_TYPES.get(text)
