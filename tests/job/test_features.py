"""What Megatron's flags add to the plain recipe, each against a run without it or on another layout."""

import importlib.util
import json
from pathlib import Path

import pytest

import megatron_ext as mx
from megatron_ext.mcore import VERSION
from megatron_ext.testing import run_on_ranks
from tests.helpers import RAMP, TINY, column, command, pretrain, records, write_corpus

BASE = f"{TINY} --global-batch-size 8 --train-iters 4"
ROPE = "--position-embedding-type rope --group-query-attention --num-query-groups 2"
PACKED = f"{ROPE} --reset-attention-mask --reset-position-ids --micro-batch-size 2"
MOE = """--num-experts 4 --swiglu --moe-shared-expert-intermediate-size 16 --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias --moe-router-load-balancing-type none"""
MLA = """--position-embedding-type rope --multi-latent-attention --q-lora-rank 8 --kv-lora-rank 8 --qk-head-dim 8
    --qk-pos-emb-head-dim 4 --v-head-dim 6 --qk-layernorm"""
TP = "--tensor-model-parallel-size 2 --sequence-parallel"
PP = "--pipeline-model-parallel-size 2"
OVERLAPPED = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
needs_0_21 = pytest.mark.skipif(VERSION < (0, 21), reason="needs megatron-core 0.21")
needs_muon = pytest.mark.skipif(not importlib.util.find_spec("emerging_optimizers"), reason="needs the muon extra")
LAYOUTS = {
    "context": (ROPE, 2, "--context-parallel-size 2"),
    "context, packed": (PACKED, 4, f"--context-parallel-size 2 {PP}"),
    "whole experts under TP": (MOE, 2, f"{TP} --expert-tensor-parallel-size 1 --expert-model-parallel-size 2"),
    "two optimizer instances": ("", 4, "--use-distributed-optimizer --num-distributed-optimizer-instances 2"),
    "aligned gathers": ("", 4, f"{PP} --num-layers-per-virtual-pipeline-stage 1 {OVERLAPPED}"),
    "uneven pipeline": ("--decoupled-lr 3e-3", 4, f"{PP} --decoder-first-pipeline-num-layers 1 --use-tp-pp-dp-mapping"),
    "one replica writes": ("", 2, "--no-ckpt-fully-parallel-save"),
    "multi-token prediction": (f"{ROPE} --mtp-num-layers 1", 2, PP),
    "latent attention": pytest.param(MLA, 2, TP, marks=needs_0_21),
    "latent attention, packed": pytest.param(f"{MLA} --reset-attention-mask", 2, TP, marks=needs_0_21),
    "Muon": pytest.param("--optimizer muon", 2, PP, marks=needs_muon),
}


@pytest.mark.parametrize(("model", "ranks", "layout"), LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.slow
def test_a_layout_trains_evaluates_and_hands_over_like_one_process(corpus, model, ranks, layout):
    pretrain(1, corpus, "one", model, "--eval-interval 1", base=BASE)
    pretrain(ranks, corpus, "run", model, layout, "--eval-interval 1 --save-interval 1 --exit-interval 3", base=BASE)
    pretrain(1, corpus, "run", model, "--eval-interval 1", base=BASE)
    for key in ("loss", "grad_norm", "valid_loss"):
        assert column("run", key) == pytest.approx(column("one", key), rel=1e-4), key


def test_prediction_is_refused_where_it_would_cross_documents(corpus):
    with pytest.raises(mx.ConfigError, match="past the ends of packed documents"):
        pretrain(2, corpus, "run", PACKED, "--mtp-num-layers 1 --context-parallel-size 2", base=BASE)


def test_a_new_run_has_stocks_gelu_and_keeps_the_one_that_it_began_with(corpus):
    def fused(folder):
        manifest = json.loads(max(Path(folder).glob("checkpoints/*/manifest.json")).read_text())
        return manifest["numerics"]["fused_activation"]

    base = f"{BASE} --init-method-std 0.3"  # the two forms differ on large inputs
    pretrain(1, corpus, "tanh", base=base)
    pretrain(1, corpus, "erf", "--no-bias-gelu-fusion", base=base)
    pretrain(1, corpus, "resumed", "--no-bias-gelu-fusion --exit-interval 2", base=base)
    pretrain(1, corpus, "resumed", base=base)
    assert [fused(folder) for folder in ("tanh", "erf", "resumed")] == [True, False, False]
    assert column("resumed") == column("erf") != column("tanh")


def test_mock_data_needs_no_corpus_and_the_log_has_the_speed():
    printed = pretrain(1, None, "run", "--mock-data --eval-global-batch-size 2", base=BASE)
    assert "TFLOP/s a rank" in printed and "left" in printed
    assert column("run", "valid_tokens") == [2 * 16]
    width, layers, length, vocabulary = 32, 4, 16, 128
    flops_per_token = 6 * (layers * (12 * width**2 + length * width) + width * vocabulary)
    for row in records("run"):
        assert row["tflops_per_gpu"] == pytest.approx(row["tokens_per_second"] * flops_per_token / 1e12)
        assert row["peak_memory_bytes"] > 2**20


def test_each_corpus_is_fingerprinted_by_one_rank():
    for number in range(4):
        write_corpus(f"part{number}", [[number + 1] * 40] * 9, eod_token=0)

    def run():
        from megatron_ext.train.agreement import share_fingerprints

        world = mx.initialize(mx.Layout())
        corpora = [mx.Corpus(f"part{number}") for number in range(4)]
        kind, read = vars(type(corpora[0].pair))["fingerprint"], []
        compute = kind.func
        kind.func = lambda pair: read.append(pair.prefix) or compute(pair)
        share_fingerprints(world, corpora)
        return [corpus.pair.fingerprint for corpus in corpora], len(read)

    expected = [mx.Corpus(f"part{number}").pair.fingerprint for number in range(4)]
    assert run_on_ranks(run, 2) == [(expected, 2)] * 2


def test_all_refused_flags_are_named_in_one_message(corpus):
    flags = "--use-torch-fsdp2 --optimizer-cpu-offload --ckpt-format torch"
    status, output = command("plan --data-path", corpus, TINY, RAMP, flags)
    assert status == 2 and "launch --stock" in output
    for line in ("--use-torch-fsdp2: the Trainer", "--optimizer-cpu-offload: offloading", "--ckpt-format: checkpoints"):
        assert line in output
