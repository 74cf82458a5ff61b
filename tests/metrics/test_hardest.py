import base64
import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, Subset, TensorDataset

import olympus_obs as oo

RANDOM = torch.Generator().manual_seed(0)
SCORES, CLASSES = torch.randn(40, 3, generator=RANDOM), torch.randint(3, (40,), generator=RANDOM)
DATA = TensorDataset(SCORES, CLASSES)


def hardest(loader, k=5, **options):
    validation = oo.Validation(loader, metric := oo.HardestSamples(k), **options)
    oo.ObserverList(validation, task=nn.Identity())
    assert validation.run() == pytest.approx(validation.run())
    return metric.samples


def worst_of(losses, targets, predictions, k=5):
    return [
        {
            "index": index,
            "loss": pytest.approx(losses[index].item(), rel=1e-5),
            "target": targets[index].tolist(),
            "prediction": predictions[index].tolist(),
        }
        for index in losses.argsort(descending=True)[:k].tolist()
    ]


def worst_classified(scores=SCORES, classes=CLASSES, k=5):
    losses = F.cross_entropy(scores, classes, reduction="none")
    return worst_of(losses, classes, scores.argmax(1), k)


@pytest.mark.parametrize(
    "loader",
    [
        lambda: DataLoader(DATA, 7, shuffle=True),
        lambda: DataLoader(DATA, 7, shuffle=True, num_workers=1, persistent_workers=True),
        lambda: DataLoader(DATA, 7, sampler=RandomSampler(DATA, num_samples=80)),
        lambda: DataLoader(DATA, None, sampler=torch.arange(40).flip(0).split(9)),
        lambda: list(DataLoader(DATA, 7)),
    ],
    ids=["shuffled", "workers", "drawn twice", "batches of indices", "list"],
)
def test_the_indices_are_the_datasets(loader):
    assert hardest(loader(), loss_fn=F.cross_entropy) == worst_classified()


def test_a_subset_a_k_above_its_size_and_no_loss():
    part = Subset(DATA, rows := [30, 4, 17])
    assert hardest(DataLoader(part, 2, shuffle=True)) == worst_classified(*DATA[rows])


@pytest.mark.parametrize("by_step", [False, True])
@pytest.mark.parametrize(
    ("loss", "each"),
    [
        (F.l1_loss, lambda p, t: (p - t).abs()),
        (lambda p, t: ((p - t) ** 4).mean(), lambda p, t: (p - t) ** 4),
        (nn.BCEWithLogitsLoss(reduction="sum"), nn.BCEWithLogitsLoss(reduction="none")),
    ],
)
def test_a_samples_loss_is_the_validations_own(loss, each, by_step):
    targets = SCORES.flip(0).sigmoid()
    options = {"step": lambda b: {"loss": loss(*b), "predictions": b[0]}}
    loader = DataLoader(TensorDataset(SCORES, targets), 7, shuffle=True)
    samples = hardest(loader, **options if by_step else {"loss_fn": loss})
    assert samples == worst_of(each(SCORES, targets).mean(1), targets, SCORES)


def test_padded_sequences_and_a_sample_with_no_target():
    scores, tokens = SCORES.reshape(8, 5, 3), CLASSES.reshape(8, 5).clone()
    tokens[0], tokens[1:4, 2:] = -100, -100
    loader = DataLoader(TensorDataset(scores, tokens), 3)
    samples = hardest(loader, 20, loss_fn=lambda p, t: F.cross_entropy(p.mT, t))
    losses = F.cross_entropy(scores.mT, tokens, reduction="none").sum(1) / (tokens >= 0).sum(1)
    assert samples == worst_of(losses.nan_to_num(-1), tokens, scores.argmax(2), 7)


def test_pictures_and_class_names_are_stored_and_resume(tmp_path):
    def run():
        loader = DataLoader(Subset(data, range(40)), 7, shuffle=True)
        validation = oo.Validation(loader, metric := oo.HardestSamples(5), step=step)
        obs = oo.ObserverList(validation, oo.Logger(tmp_path), oo.Checkpointer(tmp_path, {}))
        for _ in obs.epochs(2):
            obs.record(loss=1.0)
        return metric.samples, json.loads((tmp_path / "run.json").read_text())

    def step(batch):
        calls.append(1)
        return {"predictions": batch[2]}

    pixels = torch.randint(256, (40, 1, 9, 8), generator=RANDOM)
    data, calls = TensorDataset(pixels / 255, CLASSES, SCORES), []
    data.classes = ["shirt", "shoe", "bag"]
    for samples, info in (run(), run()):
        assert samples == worst_classified()
        assert info["classes"] == {"validation": data.classes}
        stored = info["hardest_samples"]["validation"]
        assert (stored["epoch"], len(stored["samples"]), len(calls)) == (2, 5, 12)
        for sample in stored["samples"]:
            assert sample["picture"]["shape"] == [9, 8, 1]
            own = list(base64.b64decode(sample["picture"]["pixels"]))
            assert own == pixels[sample["index"]].flatten().tolist()
