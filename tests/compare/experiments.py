"""Small real runs: each of several models, on any layout, as it is or with one change."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

import samestep as ss


def mlp(activation, depth):
    layers = [each for _ in range(depth) for each in (nn.Linear(48, 48), activation())]
    return nn.Sequential(nn.Linear(12, 48), activation(), *layers, nn.Linear(48, 5))


def conv():
    first = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU()
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(32, 5))


def transformer():
    block = nn.TransformerEncoderLayer(16, 2, 32, 0.1, "gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(20, 16), block, nn.Linear(16, 20))


class Lora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down = base, nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def lora():
    model = mlp(nn.GELU, 1).requires_grad_(False)
    return nn.Sequential(*(Lora(m) if isinstance(m, nn.Linear) else m for m in model))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.all = nn.Linear(48, 4), nn.Linear(48, 4 * 48)

    def forward(self, x):
        weight, chosen = self.gate(x).softmax(-1).max(-1)
        outputs = self.all(x).tanh().unflatten(-1, (4, 48))[torch.arange(len(x)), chosen]
        return x + weight[:, None] * outputs


def experts():
    return nn.Sequential(nn.Linear(12, 48), Experts(), Experts(), nn.Linear(48, 5))


# The model, its samples, its optimizer and rate, and its steps.
MODELS = {
    "tanh, SGD": (lambda: mlp(nn.Tanh, 1), "rows", "SGD", 0.05, 100),
    "ReLU, AdamW": (lambda: mlp(nn.ReLU, 2), "rows", "AdamW", 3e-3, 200),
    "ReLU, chaotic AdamW": (lambda: mlp(nn.ReLU, 3), "rows", "AdamW", 6e-2, 300),
    "tanh, chaotic SGD": (lambda: mlp(nn.Tanh, 2), "rows", "SGD", 0.35, 200),
    "conv, BatchNorm": (conv, "images", "SGD", 0.05, 100),
    "conv, BatchNorm, AdamW": (conv, "images", "AdamW", 1e-2, 60),
    "transformer, dropout": (transformer, "tokens", "AdamW", 1e-2, 60),
    "LoRA": (lora, "rows", "AdamW", 1e-2, 100),
    "experts": (experts, "rows", "AdamW", 2e-2, 200),
}

CHANGES = [
    "weights",
    "order",
    "data",
    "loss scale",
    "decay",
    "rate 1%",
    "dropout",
    "eps or momentum",
    "beta2 or nesterov",
    "smoothing 1%",
    "decay by hand",
    "validation set",
    "shorter",
    "late schedule",
    "late loss",
    "late class weights",
    "late collate",
    "late data",
    "late freeze",
    "late reset",
]


class Data:
    def __init__(self, kind, size, seed):
        generator = torch.Generator().manual_seed(seed)
        if kind == "tokens":
            x = torch.randint(20, (size, 8), generator=generator)
            self.x, self.y = list(x), list((x + x[:, :1] % 3) % 20)
        else:
            x = torch.randn(size, *{"rows": (12,), "images": (3, 8, 8)}[kind], generator=generator)
            self.x, self.y = list(x), list((x.flatten(1)[:, :5] * x.flatten(1)[:, 5:10]).argmax(1))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index], self.y[index]

    def relabel(self):
        """A tenth of the samples."""
        self.y[::10] = [(y + 1) % 5 for y in self.y[::10]]


class Collate:
    merges = False
    """Whether class 4 becomes class 3."""

    def __call__(self, samples):
        x, y = default_collate(samples)
        return x, y - (y == 4).long() if self.merges else y


def optimizer_for(model, kind, rate, change):
    rate *= 1.01 if change == "rate 1%" else 1
    if kind == "SGD":
        momentum = 0.89 if change == "eps or momentum" else 0.9
        options = {"momentum": momentum, "nesterov": change == "beta2 or nesterov"}
    else:
        beta2 = 0.998 if change == "beta2 or nesterov" else 0.999
        options = {"eps": 1e-7 if change == "eps or momentum" else 1e-8, "betas": (0.9, beta2)}
    decay = 2e-4 if change == "decay" else 1e-4
    return getattr(torch.optim, kind)(model.parameters(), rate, weight_decay=decay, **options)


def train(
    directory,
    name="tanh, SGD",
    change=None,
    *,
    precision=None,
    seed=0,
    steps=None,
    stop=None,
    around_forward=nullcontext,
    plateau=False,
    log=None,
    **options,
):
    """The late changes begin two thirds of the way in. `log` gives more values for a step."""
    make, samples, kind, rate, usual_steps = MODELS[name]
    steps = steps or usual_steps
    late = 2 * steps // 3
    torch.manual_seed(seed + 100 * (change == "weights"))
    model, data = make(), Data(samples, 500, seed)
    if change == "dropout":
        model.insert(len(model) - 1, nn.Dropout(0.05))
    if change == "data":
        data.relabel()
    validation = Data(samples, 40, 1000 + (change == "validation set"))
    optimizer = optimizer_for(model, kind, rate, change)
    learner = ss.Learner(model, optimizer, clip_norm=1.0, precision=precision)
    groups = {"norm_group": 4} if samples == "images" else {}
    order = seed + 100 * (change == "order")
    plan = ss.Plan(len(data), batch_size=24, steps=steps, seed=order, **groups)
    # No function of the run mentions `change`, whose value the record would then give away.
    smoothing, scale = 0.01 * (change == "smoothing 1%"), 1 + (change == "loss scale")
    weights, collate = torch.ones(20), Collate()

    def terms(batch, smoothing):
        with around_forward():
            logits = model(batch[0]).movedim(-1, 1).float()
        return F.cross_entropy(logits, batch[1], reduction="none", label_smoothing=smoothing)

    def loss(batch):
        return ss.Mean(terms(batch, smoothing) * weights[batch[1]] * scale)

    def scores(batch):
        right = model(batch[0]).argmax(-1) == batch[1]
        return {"loss": ss.Mean(terms(batch, 0.0)), "accuracy": ss.Mean(right.float())}

    options = {"audit": False, "progress": False, "collate": collate} | options
    state = {"net": learner}
    if plateau:
        state["plateau"] = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.99, 0)
    with ss.Run(plan, data, state=state, directory=directory, **options) as run:
        for step in run:
            if step.number == late and change == "late loss":
                smoothing = 0.1
            elif step.number == late and change == "late class weights":
                weights[0] = 1.5
            elif step.number == late and change == "late collate":
                collate.merges = True
            elif step.number == late:
                change_midway(change, model, optimizer, data)
            step.log(train=step.update(learner, loss), **log(step) if log else {})
            if plateau and step.number >= late:
                state["plateau"].step(run.evaluate(validation, scores)["loss"])
            if change == "decay by hand":
                for parameter in model.parameters():
                    parameter.detach().mul_(1 - 1e-4)
            if step.every(steps // 5):
                step.log(val=run.evaluate(validation, scores))
            if change == "shorter" and step.number == late:
                step.finish()
            if step.number == stop:
                step.save()
                break


def change_midway(change, model, optimizer, data):
    if change == "late schedule":
        optimizer.param_groups[0]["lr"] *= 0.9
    elif change == "late data":
        data.relabel()
    elif change == "late freeze":
        [p for p in model.parameters() if p.requires_grad][-1].requires_grad_(False)
    elif change == "late reset":
        optimizer.state.clear()
