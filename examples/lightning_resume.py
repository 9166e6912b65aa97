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
        predictions = self.line(batch["x"].float().unsqueeze(1)).squeeze(1)
        return (predictions - batch["y"]).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.1)


if __name__ == "__main__":
    parser = mx.DataModule.add_arguments(argparse.ArgumentParser())
    parser.add_argument("--steps", type=int, default=5, help="the step at which training ends")
    args = parser.parse_args()
    data = mx.DataModule.from_arguments(args)

    last = Path("runs/lightning/last.ckpt")
    saving = lightning.pytorch.callbacks.ModelCheckpoint(
        last.parent, "last", every_n_train_steps=1, enable_version_counter=False
    )
    trainer = lightning.Trainer(max_steps=args.steps, callbacks=[saving], logger=False, enable_progress_bar=False)
    resume_from = None
    if last.exists():
        resume_from = last
    trainer.fit(Regression(), datamodule=data, ckpt_path=resume_from)
    print(f"{data.consumed_samples} samples consumed")
