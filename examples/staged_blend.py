"""A mixture that changes during the run, under a batch size that grows in stages.

megatron-ext plan examples/staged_blend.py --nproc 2 --plot --script-args WEB_PREFIX CODE_PREFIX runs/staged
megatron-ext launch --cpu --nproc 2 examples/staged_blend.py WEB_PREFIX CODE_PREFIX runs/staged
"""

import sys

import megatron_ext as mx

web, code, directory = sys.argv[1:]
sources = {name: mx.GPTDataset(mx.Corpus(prefix), seq_length=32) for name, prefix in (("web", web), ("code", code))}
blend = mx.Blend(sources, {"0 tokens": {"web": 8, "code": 2}, "2K tokens": {"web": 5, "code": 5}})
plan = mx.Plan(blend, mx.BatchSchedule.stages("0:4 1K:8"), "4K tokens")

world = mx.initialize(mx.Layout(micro_batch_size=2))
model = mx.build_gpt(
    world, vocab_size=257, max_position_embeddings=32, num_layers=2, hidden_size=32, num_attention_heads=2
)
for _ in mx.Trainer(world, plan, model, mx.build_optimizer(model, lr=3e-3), directory=directory).run():
    pass
