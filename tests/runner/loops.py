"""The parts of small plain loops."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def dataset(size=100, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(size, 6, generator=generator)
    return TensorDataset(x, (x[:, :3] + torch.randn(size, 3, generator=generator)).argmax(1))


def loader(size=100, batch_size=8, seed=0, **options):
    return DataLoader(dataset(size, seed), batch_size, **options)


def network(*middle, outputs=3):
    return nn.Sequential(nn.Linear(6, 8), *middle, nn.Tanh(), nn.Linear(8, outputs))


def sgd(model, lr=0.05, **options):
    return torch.optim.SGD(model.parameters(), lr, **options)


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def epoch(model, optimizer, batches, loss_fn=F.cross_entropy):
    return [update(optimizer, loss_fn(model(x), y)) for x, y in batches]


def fit(model, optimizer=None, epochs=4, loss_fn=F.cross_entropy, batches=None):
    optimizer, batches = optimizer or sgd(model), batches or loader(shuffle=True)
    return [epoch(model, optimizer, batches, loss_fn) for _ in range(epochs)]


@torch.no_grad()
def evaluate(model, batches):
    return [F.cross_entropy(model(x), y).item() for x, y in batches]


def gan(steps_of_critic=1, epochs=4):
    """Returns each side's losses."""
    generator, critic = network(nn.BatchNorm1d(8), outputs=6), network(nn.Dropout(), outputs=1)
    for_generator, for_critic = sgd(generator), sgd(critic)
    losses = [], []

    def judged(x, as_real):
        return F.binary_cross_entropy_with_logits(critic(x), torch.full((len(x), 1), as_real))

    for _ in range(epochs):
        for index, (x, _) in enumerate(loader(96, shuffle=True), 1):
            fake = generator(torch.randn_like(x))
            losses[0].append(update(for_critic, judged(x, 1.0) + judged(fake.detach(), 0.0)))
            if index % steps_of_critic == 0:
                losses[1].append(update(for_generator, judged(fake, 1.0)))
        with torch.no_grad():
            generator(torch.randn(4, 6))
    return losses
