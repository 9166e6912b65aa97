"""Accumulation, a batch ramp and a step policy for a plain torch module, without Megatron:

megatron-ext launch --cpu --nproc 2 examples/plain_torch.py
"""

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

import megatron_ext as mx

dist.init_process_group("gloo")
torch.manual_seed(0)
inputs = torch.randn(2000, 8)
loader = mx.add_megatron_sampler(
    DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True))),
    micro_batch_size=4,
    global_batch_size=32,
    rampup_batch_size=[8, 8, 400],
    dataloader_type="batch",  # this rank's whole share of each global batch
    rank=dist.get_rank(),
    world_size=dist.get_world_size(),
)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
policy = mx.StepPolicy(clip_norm=1.0, spike_factor=10)


def loss_fn(model: torch.nn.Module, microbatch: list[torch.Tensor]) -> torch.Tensor:
    features, targets = microbatch
    return torch.nn.functional.mse_loss(model(features), targets)


for batch in loader:
    result = mx.train_step(model, batch, loss_fn, optimizer, micro_batch_size=4, policy=policy)
if dist.get_rank() == 0:
    print(f"last batch: {result.samples} samples, loss {result.loss:.6f}")
dist.destroy_process_group()
