from megatron_ext import cli
from megatron_ext.rehearse.job import RecipeJob
from megatron_ext.rehearse.report import rehearse
from megatron_ext.rehearse.stage import Setting
from tests.helpers import words

SMALL = """--num-layers 4 --hidden-size 128 --num-attention-heads 4 --seq-length 128 --vocab-size 1000 --lr 1e-3
    --micro-batch-size 2 --global-batch-size 16 --train-iters 2 --hidden-dropout 0 --attention-dropout 0"""
LLAMA = """--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear --group-query-attention
    --num-query-groups 2 --untie-embeddings-and-output-weights"""
TP = "--tensor-model-parallel-size 2"
PP = "--pipeline-model-parallel-size 2"
RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
EXPERTS = "--num-experts 4 --moe-aux-loss-coeff 0.01"


def job_of(ranks, *flags):
    return RecipeJob.of(cli.parse("pretrain", words(*flags)), ranks)


def stages_of(ranks, *flags, kernels="te", imbalance=1.0):
    return rehearse(job_of(ranks, *flags), Setting(ranks, kernels, imbalance))
