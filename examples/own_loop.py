"""A loop of your own from the loose parts, placed for a resume after CONSUMED samples:

megatron-ext launch --cpu --nproc 2 examples/own_loop.py PREFIX CONSUMED
"""

import sys

from megatron.core.num_microbatches_calculator import get_current_global_batch_size, update_num_microbatches

import megatron_ext as mx

train, valid, _ = mx.Corpus(sys.argv[1]).split("9,1")
batch = mx.BatchSchedule.rampup(2, 8, increment=2, over="24 samples")
plan = mx.Plan(mx.GPTDataset(train, 16), batch, "48 samples", valid=mx.GPTDataset(valid, 16))
consumed = int(sys.argv[2])  # from your checkpoint: the whole state of the data

world = mx.initialize(mx.Layout(micro_batch_size=1, pipeline=2))
model = mx.build_gpt(
    world, vocab_size=257, max_position_embeddings=16, num_layers=2, hidden_size=32, num_attention_heads=2
)
optimizer = mx.build_optimizer(model, lr=1e-2)
mx.register_microbatch_calculator(batch, world.layout.micro_batch_size, world.data_size, consumed_samples=consumed)
loaders = mx.build_loaders(world, plan, consumed_samples=consumed, eval_iters=1)
scheduler = mx.PipelineScheduler(world, model, seq_length=plan.seq_length)

while loaders.do_train and consumed < plan.samples:
    update_num_microbatches(consumed)  # the ramp sets this step's batch size
    optimizer.zero_grad()
    output = scheduler.forward_backward_step(loaders.train)
    optimizer.step()
    consumed += get_current_global_batch_size()
    if world.rank == 0:
        print(f"{consumed} samples: loss {output.loss:.3f}")

for chunk in model:
    chunk.eval()
for name, data in loaders.valid.items():
    (count,) = data.num_microbatches  # one entry, as eval_iters is 1
    output = scheduler.forward_backward_step(iter(data), forward_only=True, num_microbatches=count)
    if world.rank == 0:
        print(f"{name}: loss {output.loss:.3f}")
