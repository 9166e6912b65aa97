"""The flags of `pretrain`, which `plan` takes as well. They are Megatron's, with its meanings, unless marked "ours"."""

import argparse
from collections.abc import Callable
from typing import Any

from megatron_ext.data.gpt import SHUFFLES
from megatron_ext.data.weights import RULES
from megatron_ext.errors import ConfigError, whole
from megatron_ext.layout import Layout

Add = Callable[..., Any]


def _data(add: Add) -> None:
    paths = {"nargs": "+", "metavar": "[WEIGHT] PREFIX"}
    add("--data-path", **paths, help="corpora for all three splits")
    add("--data-args-path", metavar="FILE", help="a file with the words of --data-path")
    add("--split", help="shares of --data-path for train, validation and test (default: 969,30,1)")
    for split in ("train", "valid", "test"):
        add(f"--{split}-data-path", **paths)
    add("--per-split-data-args-path", metavar="FILE", help='a JSON file with "train", "valid" and "test" lists')
    add("--data-weights", metavar="RULE", help=f"ours: for lists without weights, {RULES}")
    add(
        "--data-stage",
        nargs="+",
        action="append",
        default=[],
        metavar="WORD",
        help='ours: "8B tokens" WEIGHT PREFIX ...',
    )
    add("--data-order", choices=("instant", "megatron"), default="instant", help="ours: whose sample order")
    add("--data-cache-path", help="for --data-order megatron")
    add("--shuffle", choices=SHUFFLES, default="documents", help="ours")
    add("--seq-length", type=int)
    add("--seed", type=int, default=1234)
    add("--eod-token", type=int, help="ours: the end token of corpora without a sidecar")
    for flag in ("reset-position-ids", "reset-attention-mask", "eod-mask-loss"):
        add(f"--{flag}", action="store_true")
    add("--no-mmap-bin-files", dest="mmap_bin_files", action="store_false")
    add("--num-workers", type=int, default=1)


def _batch(add: Add) -> None:
    add("--micro-batch-size", type=int, default=1)
    add("--global-batch-size", type=int, help="default: one microbatch on each data-parallel rank")
    add("--rampup-batch-size", type=int, nargs=3, metavar=("START", "INCREMENT", "SAMPLES"))
    add("--step-batch-size-schedule", metavar='"0:768 250B:1536"', help="stages, with thresholds in tokens")
    add("--decrease-batch-size-if-needed", action="store_true")
    add("--train-iters", type=int)
    add("--train-samples", type=int)
    add("--train-tokens", help="ours: such as 10B")
    add("--train-epochs", help="ours")


def _layout(add: Add) -> None:
    for name in ("tensor-model", "pipeline-model", "context", "expert-model"):
        add(f"--{name}-parallel-size", type=int, default=1)
    add("--num-layers-per-virtual-pipeline-stage", type=int)
    for flag in ("sequence-parallel", "use-distributed-optimizer", "overlap-grad-reduce", "overlap-param-gather"):
        add(f"--{flag}", action="store_true")
    add("--distributed-timeout-minutes", type=float, default=10)


def _model(add: Add) -> None:
    add("--vocab-size", type=int, help="default: that of the tokenizer in the corpora's sidecars")
    add("--make-vocab-size-divisible-by", type=int, default=128)
    sizes = "num-layers hidden-size num-attention-heads ffn-hidden-size kv-channels num-query-groups"
    sizes += " max-position-embeddings"
    for name in f"{sizes} num-experts moe-ffn-hidden-size moe-router-topk recompute-num-layers".split():
        add(f"--{name}", type=int)
    for name in (
        "hidden-dropout",
        "attention-dropout",
        "init-method-std",
        "norm-epsilon",
        "moe-aux-loss-coeff",
        "moe-z-loss-coeff",
    ):
        add(f"--{name}", type=float)
    add("--position-embedding-type", choices=("learned_absolute", "rope", "none"), default="learned_absolute")
    add("--use-rotary-position-embeddings", dest="position_embedding_type", action="store_const", const="rope")
    add("--rotary-base", type=int, default=10000)
    add("--rotary-percent", type=float, default=1.0)
    add("--use-rope-scaling", action="store_true")
    add("--rope-scaling-factor", type=float, help="default: 8")
    add("--normalization", choices=("LayerNorm", "RMSNorm"))
    add("--moe-router-load-balancing-type", choices=("aux_loss", "seq_aux_loss", "sinkhorn", "none"))
    add("--moe-token-dispatcher-type", choices=("alltoall", "allgather"))
    switches = "swiglu group-query-attention untie-embeddings-and-output-weights disable-bias-linear"
    for flag in f"{switches} add-qkv-bias qk-layernorm moe-router-pre-softmax bf16 fp16".split():
        add(f"--{flag}", action="store_true")
    add("--fp8-format", choices=("e4m3", "hybrid"))
    add("--fp8-recipe", choices=("tensorwise", "mxfp8", "blockwise"))
    add("--recompute-granularity", choices=("full", "selective"))
    add("--recompute-activations", dest="recompute_granularity", action="store_const", const="selective")
    add("--recompute-method", choices=("uniform", "block"))
    add("--backend", "--transformer-impl", choices=("auto", "te", "transformer_engine", "local"), default="auto")


def _optimizer(add: Add) -> None:
    for name in ("lr", "min-lr", "weight-decay", "adam-beta1", "adam-beta2", "adam-eps", "lr-warmup-fraction"):
        add(f"--{name}", type=float)
    for name in ("loss-scale", "initial-loss-scale", "min-loss-scale"):
        add(f"--{name}", type=float, help="with --fp16")
    for name in ("loss-scale-window", "hysteresis"):
        add(f"--{name}", type=int, help="with --fp16")
    add("--optimizer", choices=("adam", "sgd"), default="adam")
    add("--lr-decay-style", choices=("constant", "linear", "cosine", "inverse-square-root", "WSD"), default="linear")
    add("--lr-wsd-decay-style", choices=("exponential", "linear", "cosine", "minus_sqrt"), default="exponential")
    for name in ("warmup", "decay", "wsd-decay"):
        add(f"--lr-{name}-iters", type=int)
        add(f"--lr-{name}-samples", type=int)
    add("--clip-grad", type=float, default=1.0, help="0 turns clipping off")
    add("--clip-from-step", type=int, default=1, help="ours")
    add("--skip-above", type=float, help="ours: skip a step whose norm exceeds this multiple of --clip-grad")
    add("--spike-factor", type=float, help="ours: skip a step whose norm exceeds this multiple of the recent median")
    add("--spike-window", type=int, default=50, help="ours")
    add("--max-consecutive-skips", type=int, default=50, help="ours")
    add("--skip-steps", "--iterations-to-skip", nargs="*", metavar="N[-M]", help="kept in checkpoints until given anew")


def _run(add: Add) -> None:
    add("--save", metavar="DIR", help="the run folder; the run resumes from it by itself")
    add("--load", metavar="DIR", help="a run folder or one checkpoint, used while --save has none")
    add("--finetune", action="store_true", help="take only the weights from --load, and begin a new run")
    for name in ("save-interval", "eval-interval", "exit-interval"):
        add(f"--{name}", type=int)
    add("--keep-checkpoints", type=int, help="ours: delete all but the newest N")
    add("--allow-plan-change", action="store_true", help="ours: resume although the consumed part of the plan differs")
    add("--exit-duration-in-mins", type=float)
    add("--eval-iters", type=int, default=10)
    add("--full-validation", action="store_true")
    add("--multiple-validation-sets", action="store_true", help="evaluate each validation corpus on its own")
    add("--log-interval", type=int, default=10)
    add("--tensorboard-dir")


def _always(add: Add) -> None:
    flags = """use-mcore-models exit-signal-handler override-opt_param-scheduler no-create-attention-mask-in-dataloader
        no-gradient-accumulation-fusion no-masked-softmax-fusion no-persist-layer-norm"""
    for name in flags.split():
        add(f"--{name}", action="store_true")
    add("--ckpt-format", choices=["torch_dist"])


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FLAGS (see --help)"
    for title, group in {
        "data": _data,
        "batch and length": _batch,
        "layout": _layout,
        "model": _model,
        "optimizer": _optimizer,
        "run": _run,
        "what holds with or without these flags": _always,
    }.items():
        group(parser.add_argument_group(title).add_argument)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def at_most_one(args: argparse.Namespace, *names: str) -> str | None:
    given = [name for name in names if getattr(args, name) is not None and getattr(args, name) is not False]
    if len(given) > 1:
        raise ConfigError(f"{flag(given[0])} and {flag(given[1])} cannot both be given.")
    return given[0] if given else None


def require(args: argparse.Namespace, *names: str) -> None:
    if missing := [flag(name) for name in names if getattr(args, name) is None]:
        raise ConfigError(f"{', '.join(missing)} must be given.")


def layout_from(args: argparse.Namespace) -> Layout:
    virtual, stages = 1, whole("--pipeline-model-parallel-size", args.pipeline_model_parallel_size)
    if (per_chunk := args.num_layers_per_virtual_pipeline_stage) is not None:
        require(args, "num_layers")
        virtual, rest = divmod(args.num_layers, stages * whole("--num-layers-per-virtual-pipeline-stage", per_chunk))
        if rest or not virtual:
            raise ConfigError(
                f"{args.num_layers} layers do not divide into chunks of {per_chunk} on {stages} pipeline stages."
            )
    return Layout(
        args.micro_batch_size,
        tensor=args.tensor_model_parallel_size,
        pipeline=stages,
        virtual=virtual,
        context=args.context_parallel_size,
        expert=args.expert_model_parallel_size,
        sequence_parallel=args.sequence_parallel and args.tensor_model_parallel_size > 1,  # as in Megatron
    )
