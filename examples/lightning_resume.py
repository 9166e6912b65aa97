"""Lightning with our DataModule. Run it again with more steps, and it goes on from the middle of the epoch:

python examples/lightning_resume.py --train-file data.jsonl --steps 5
"""

import argparse
from pathlib import Path

import lightning
import torch

import megatron_ext as mx


class Regression(lightning.LightningModule):
    """Rows are like {"x": 1.0, "y": 3.0}."""

    def __init__(self) -> None:
        super().__init__()
        self.line = torch.nn.Linear(1, 1)

    def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return (self.line(batch["x"].float()[:, None])[:, 0] - batch["y"]).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.1)


if __name__ == "__main__":
    parser = mx.DataModule.add_arguments(argparse.ArgumentParser())
    parser.add_argument("--steps", type=int, default=5)
    args, last = parser.parse_args(), Path("runs/lightning/last.ckpt")
    data = mx.DataModule.from_arguments(args)
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        last.parent, "last", every_n_train_steps=1, enable_version_counter=False
    )
    trainer = lightning.Trainer(max_steps=args.steps, callbacks=[saving], logger=False, enable_progress_bar=False)
    trainer.fit(Regression(), datamodule=data, ckpt_path=last if last.exists() else None)
    print(f"{data.consumed_samples} samples consumed")
