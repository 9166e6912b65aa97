"""The demo's job as a script. It stops inside the ramp, and then resumes on any layout:

megatron-ext launch --cpu --nproc 4 examples/pretrain_gpt.py runs/example 2 2    # TP=2 x PP=2, up to step 40
megatron-ext launch --cpu --nproc 2 examples/pretrain_gpt.py runs/example 1 1    # DP=2, to the end
"""

import sys

import megatron_ext as mx
from megatron_ext.cli.demo import make_corpora

directory, tensor, pipeline = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
world = mx.initialize(mx.Layout(micro_batch_size=4, tensor=tensor, pipeline=pipeline))
prefixes = world.broadcast_object(make_corpora(f"{directory}/data") if world.rank == 0 else None)

train, valid = {}, {}
for name, prefix in prefixes.items():
    first, second, _ = mx.Corpus(prefix).split("97,3")
    train[name], valid[name] = mx.GPTDataset(first, seq_length=64), mx.GPTDataset(second, seq_length=64)
batch = mx.BatchSchedule.rampup(8, 16, increment=8, over="400 samples")
plan = mx.Plan(mx.Blend(train, {"prose": 6, "code": 4}), batch, "70 steps", valid=valid)

model = mx.build_gpt(
    world, vocab_size=257, max_position_embeddings=64, num_layers=2, hidden_size=64, num_attention_heads=4
)
optimizer = mx.build_optimizer(model, lr=4e-3, min_lr=4e-4)
schedule = mx.LRSchedule(warmup="80 samples", style="cosine")
trainer = mx.Trainer(world, plan, model, optimizer, directory=directory, lr_schedule=schedule, eval_iters=4)
for result in trainer.run():
    if result.step == 40:
        trainer.request_stop()
