"""Lightning on any job shape: srun -K slurmkit exec --distributed --check -- python examples/lightning_fit.py"""

import lightning
import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

import slurmkit


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return (self.layer(batch) - 2 * batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Launched(TorchElasticEnvironment):
    """torchrun's variables, without Lightning's demand that every node has as many ranks as devices."""

    def validate_settings(self, num_devices, num_nodes):
        pass


if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(torch.rand(64, 1), batch_size=4, num_workers=slurmkit.cpus() - 1)
    devices = -1 if slurmkit.gpus() else slurmkit.ranks().local_world_size
    trainer = lightning.Trainer(strategy="ddp", devices=devices, plugins=[Launched()], max_epochs=1, barebones=True)
    trainer.fit(Line(), loader)
    total = trainer.strategy.reduce(torch.tensor(trainer.global_rank + 1), reduce_op="sum")
    trainer.print(f"{trainer.world_size} ranks add up to {total.item()}")
