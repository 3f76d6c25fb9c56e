"""Lightning on any job shape: srun -K slurmkit exec --distributed --check -- python examples/lightning_fit.py"""

import lightning
import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy

import slurmkit


class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.samples = torch.nn.Linear(1, 1), 0

    def training_step(self, batch):
        self.samples += len(batch)
        return (self.layer(batch) - 2 * batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Launched(TorchElasticEnvironment):
    """torchrun's variables, without Lightning's demand that every node has as many ranks as devices."""

    def validate_settings(self, num_devices, num_nodes):
        pass


class EveryRank(DDPStrategy):
    """Divides the data among the ranks that there are. Lightning would count nodes times devices."""

    @property
    def distributed_sampler_kwargs(self):
        return {"num_replicas": self.world_size, "rank": self.global_rank}


if __name__ == "__main__":
    loader = torch.utils.data.DataLoader(torch.rand(60, 1), batch_size=4, num_workers=slurmkit.cpus() - 1)
    devices = -1 if slurmkit.gpus() else slurmkit.ranks().local_world_size
    strategy, model = EveryRank(cluster_environment=Launched()), Line()
    trainer = lightning.Trainer(strategy=strategy, devices=devices, max_epochs=1, barebones=True)
    trainer.fit(model, loader)
    total, samples = strategy.reduce(torch.tensor([trainer.global_rank + 1, model.samples]), reduce_op="sum").tolist()
    trainer.print(f"{trainer.world_size} ranks add up to {total}\nthey trained on {samples} samples")
