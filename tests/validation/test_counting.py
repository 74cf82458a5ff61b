"""A loss counts as over all samples at once, whether a model, a step or a `loss_fn` gives it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import _get_current_function_mode_stack

import olympus_obs as oo
from tests.validation.test_validation_steps import validated

pytestmark = pytest.mark.filterwarnings("error::olympus_obs.ObserverWarning")

RANDOM = torch.Generator().manual_seed(0)
SCORES = torch.randn(12, 6, 4, generator=RANDOM)
# Padded with zeros. The first batch has no padding, and so shows the least.
LENGTHS = torch.tensor([6, 6, 2, 5, 3, 4, 2, 6, 3, 2, 4, 5])
TOKENS = torch.randint(1, 4, (12, 6), generator=RANDOM) * (torch.arange(6) < LENGTHS[:, None])
PAIRS = list(zip(SCORES.split([2, 1, 5, 4]), TOKENS.split([2, 1, 5, 4]), strict=True))


def ctc(p, t, **options):
    frames = torch.full((len(t),), 18)
    scores = p.repeat(1, 3, 1).log_softmax(2).transpose(0, 1)
    return F.ctc_loss(scores, t, frames, (t > 0).sum(1), **options)


LOSSES = {
    "ignoring": lambda p, t, **o: F.cross_entropy(p.mT, t, ignore_index=0, **o),
    "weighted": lambda p, t, **o: F.cross_entropy(p.mT, t, torch.arange(4.0), **o),
    "shifted": lambda p, t, **o: F.cross_entropy(p[:, :-1].mT, t[:, 1:], ignore_index=0, **o),
    "filled": lambda p, t, **o: F.cross_entropy(p.mT, t.masked_fill(t == 0, -100), **o),
    "picked": lambda p, t, **o: F.cross_entropy(p[t > 0], t[t > 0], **o),
    "picked values": lambda p, t, **o: F.mse_loss(p[t > 0].sum(1), t[t > 0].float(), **o),
    "values": lambda p, t, **o: F.mse_loss(p.sum(2), t.float(), **o),
    "ctc": ctc,
}


class Own(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.loss = loss

    def forward(self, source, translation):
        return self.loss(source, translation)


def by_model(loss):
    return validated([{"source": p, "translation": t} for p, t in PAIRS], model=Own(loss))


def by_step(loss):
    return validated(PAIRS, step=lambda batch: {"loss": loss(*batch)})


def by_loss_fn(loss):
    return validated(PAIRS, oo.Loss(), model=nn.Identity(), loss_fn=loss)


WAYS = pytest.mark.parametrize("way", [by_model, by_step, by_loss_fn])


@WAYS
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_one_of_torchs_losses(way, loss, reduction):
    values = way(lambda p, t: LOSSES[loss](p, t, reduction=reduction))
    assert values == {"loss": pytest.approx(LOSSES[loss](SCORES, TOKENS).item())}


@pytest.mark.parametrize("way", [by_model, by_step])
def test_a_cross_entropy_with_a_penalty(way):
    def loss(p, t):
        return LOSSES["ignoring"](p, t) + 0.5

    assert way(loss) == {"loss": pytest.approx(loss(SCORES, TOKENS).item())}


@pytest.mark.parametrize("way", [by_model, by_step])
def test_a_loss_that_is_written_by_hand(way):
    def loss(p, t):
        return (p.sum(2) - t).abs().mean()

    assert way(loss) == {"loss": pytest.approx(loss(SCORES, TOKENS).item())}


@WAYS
@pytest.mark.parametrize("add", [lambda a, b: a + b, lambda a, b: sum([b, a]), torch.Tensor.sub_])
def test_a_sum_plus_other_terms_is_told_unless_it_is_divided(way, add):
    def total(p, t):
        return add(LOSSES["values"](p, t, reduction="sum"), p.square().sum())

    with pytest.warns(oo.ObserverWarning, match="mse_loss with reduction='sum'") as caught:
        way(total)
    assert len(caught) == 1
    expected = {"loss": pytest.approx(total(SCORES, TOKENS).item() / 12)}
    assert way(lambda p, t: total(p, t) / len(t)) == expected
    assert way(lambda p, t: total(p, t).div_(len(t))) == expected


@WAYS
@pytest.mark.parametrize("loss", ["ignoring", "values"])
def test_only_the_first_batch_is_watched_if_it_shows_enough(way, loss):
    watched = []
    way(lambda p, t: watched.append(len(_get_current_function_mode_stack())) or LOSSES[loss](p, t))
    assert watched[0] and not any(watched[-3:])


def test_the_default_accuracy_leaves_out_what_a_steps_loss_does():
    def step(batch):
        return {"loss": LOSSES["ignoring"](*batch), "predictions": batch[0].mT}

    right = (SCORES.argmax(2) == TOKENS)[TOKENS > 0]
    assert validated(PAIRS, step=step)["accuracy"] == right.double().mean().item()


def test_a_loss_fn_that_shifts_beside_an_accuracy_that_does_not():
    options = {"model": nn.Identity(), "loss_fn": LOSSES["shifted"]}
    assert list(validated(PAIRS, **options)) == ["loss"]
    with pytest.warns(oo.ObserverWarning, match="no shift.*next_token") as caught:
        validated(PAIRS, oo.Accuracy(class_dim=-1), **options)
    assert len(caught) == 1


class Nodes(nn.Module):
    def forward(self, x, y, held_out):
        return {"logits": x, "loss": F.cross_entropy(x[held_out], y[held_out])}


class TimeFirst(nn.Module):
    def forward(self, x, y):
        scores = x.transpose(0, 1)
        return {"logits": scores, "loss": F.cross_entropy(scores.mT, y.T, ignore_index=0)}


class LossOnly(nn.Module):
    def forward(self, x, y):
        return {"loss": LOSSES["ignoring"](x, y)}


@pytest.mark.parametrize(
    ("model", "batch"),
    [
        (LossOnly(), lambda p, t: {"x": p, "y": t}),
        (Nodes(), lambda p, t: {"x": p.flatten(0, 1), "y": t.flatten(), "held_out": t.ravel() > 0}),
        (TimeFirst(), lambda p, t: {"x": p, "y": t}),
    ],
)
def test_logits_that_do_not_line_up_are_scored_as_the_loss_got_them(model, batch):
    right = (SCORES.argmax(2) == TOKENS)[TOKENS > 0].double().mean().item()
    expected = {"loss": LOSSES["ignoring"](SCORES, TOKENS).item(), "accuracy": right}
    for metrics in ([], [oo.Accuracy(class_dim=-1)]):
        values = validated([batch(*pair) for pair in PAIRS], *metrics, model=model)
        assert values == pytest.approx(expected)
