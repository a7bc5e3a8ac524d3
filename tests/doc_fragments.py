"""For each page with fragments: what they take for granted, and what must hold after them.

A model that a page names is a tiny one, in a folder of that name.
"""

ON_TWO_RANKS = ("causes.md", "hardware.md")

AROUND = {
    "causes.md": (
        """
import torch, torch.distributed as dist, torch.nn.functional as F
torch.manual_seed(0)
net, x, y = torch.nn.Linear(3, 4), torch.randn(8, 3), torch.tensor([0, 1, -100, 2, 3, 0, 1, 2])
[whole] = torch.autograd.grad(F.cross_entropy(net(x), y), net.weight)
model, world_size = torch.nn.parallel.DistributedDataParallel(net), 2
window = list(zip(x.split(2), y.split(2)))[dist.get_rank() :: 2]
""",
        "torch.testing.assert_close(net.weight.grad, whole)",
    ),
    "hardware.md": (
        """
import collections, torch, samestep as ss
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
torch.manual_seed(0)
layers = collections.OrderedDict(up=torch.nn.Linear(4, 8), down=torch.nn.Linear(8, 4))
model, data, processes = torch.nn.Sequential(layers), torch.randn(10, 4), 2
plan, loss = ss.Plan(10, batch_size=5, steps=2), lambda x: ss.Mean((model(x) - x) ** 2)
""",
        "assert learner.updates == 2",
    ),
    "lightning.md": (
        """
module = Classifier()
module.encode = lambda batch: module.net(batch[0])
module.combine = lambda rows: (rows @ rows.T).logsumexp(1).mean()
""",
        """
trainer = L.Trainer(strategy=strategy, accelerator="cpu", max_steps=1)
trainer.fit(module, loader)
assert "loss" in trainer.callback_metrics
""",
    ),
    "pretraining.md": (
        """
import lightning as L
from torch.utils.data import DataLoader
from transformers import TrainingArguments
from samestep.lightning import SameStepStrategy
from samestep.transformers import SameStepTrainer
from tests.trl_adapter import support
model = support.model().float()
class Module(L.LightningModule):
    def training_step(self, batch):
        return self.net(**batch).loss
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
module = Module()
module.net = model
a = b = c = web = code = [dict.fromkeys(["input_ids", "labels"], torch.arange(3, 7))] * 50
""",
        "assert trainer.global_step == 20 and first.samples(100) == then.samples(100)",
    ),
    "sentence-transformers.md": (
        """
from tests.sentence_transformers_adapter import support
support.encoder().float().save("sentence-transformers/all-MiniLM-L6-v2")
pairs = support.texts()
""",
        "assert trainer.state.global_step == trainer.plan.steps",
    ),
    "steps.md": (
        """
net = torch.nn.BatchNorm1d(2)
groups, step_size = torch.randn(64, 2).split(32), 64
optimizer, mean_loss = torch.optim.SGD(net.parameters(), 0.5), lambda x: net(x).sum(1).mean()
""",
        "assert net.num_batches_tracked == 2 and net.bias.tolist() == [-0.5, -0.5]",
    ),
    "trl.md": (
        """
from tests.trl_adapter import support
support.model().float().save_pretrained("distilbert/distilgpt2")
support.tokenizer().save_pretrained("distilbert/distilgpt2")
dataset = support.dataset("text", 40, 0)
""",
        "assert trainer.state.global_step == trainer.plan.steps == 6",
    ),
}
