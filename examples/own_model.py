"""A model of your own under the Trainer. It stops at step 10, and the same command resumes it:

megatron-ext launch --cpu --nproc 2 examples/own_model.py PREFIX runs/own
"""

import sys
from collections.abc import Callable, Iterator

import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule

import megatron_ext as mx

VOCAB_SIZE = 257


class RecurrentModel(MegatronModule):
    """Plain torch layers. `MegatronModule` adds `config`, and the `sharded_state_dict` that checkpoints need."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__(config)
        self.embedding = torch.nn.Embedding(VOCAB_SIZE, config.hidden_size)
        self.layers = torch.nn.GRU(config.hidden_size, config.hidden_size, config.num_layers, batch_first=True)
        self.head = torch.nn.Linear(config.hidden_size, VOCAB_SIZE)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden, _ = self.layers(self.embedding(tokens))
        return self.head(hidden)


def forward_step(data_iterator: Iterator[dict], model: torch.nn.Module) -> tuple[torch.Tensor, Callable]:
    batch = next(data_iterator)

    def loss_func(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict]:
        losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")
        return (losses * batch["loss_mask"]).sum(), batch["loss_mask"].sum(), {}

    return model(batch["tokens"]), loss_func


plan = mx.Plan(mx.GPTDataset(mx.Corpus(sys.argv[1]), 16), mx.BatchSchedule.constant(8), "20 steps")
world = mx.initialize(mx.Layout(micro_batch_size=4))  # it seeds all replicas alike
config = TransformerConfig(num_layers=1, hidden_size=32, num_attention_heads=1)
model = DistributedDataParallel(config, DistributedDataParallelConfig(), RecurrentModel(config).to(world.device))
optimizer = mx.build_optimizer(model, lr=1e-2)
trainer = mx.Trainer(world, plan, model, optimizer, forward_step=forward_step, directory=sys.argv[2], exit_interval=10)
for _ in trainer.run():
    pass
