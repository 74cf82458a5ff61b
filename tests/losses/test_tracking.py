"""A recorded loss counts as over all samples at once, and the metrics line up as it did."""

import sys

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score

import olympus_obs as oo
from tests.devices import Remote, remote
from tests.validation.test_counting import BY_HAND, LOSSES, MASKED, PAIRS, SCORES, TOKENS

FIRSTS = [(p[:, 0], t[:, 0] * (t[:, 3] > 0)) for p, t in PAIRS]
FIRST = tuple(torch.cat(each) for each in zip(*FIRSTS, strict=True))
WAYS = {"tensor": lambda loss: loss, "item": torch.Tensor.item, "detached": torch.Tensor.detach}


def trained(loss_fn, *metrics, pairs=PAIRS, way="tensor", backward=True):
    obs = oo.ObserverList(*metrics or [oo.Loss()])
    for scores, targets in obs.batches(pairs):
        loss = loss_fn(scores.clone().requires_grad_(backward), targets)
        if backward:
            (loss / 4).backward() if way == "tensor" else loss.backward()
        obs.record(loss=WAYS[way](loss), predictions=scores)
    obs.end_train()
    return obs.value()


@pytest.mark.parametrize(("way", "backward"), [*((way, True) for way in WAYS), ("item", False)])
@pytest.mark.parametrize("loss", [name for name in LOSSES if name != "ctc"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_one_of_torchs_losses(loss, reduction, way, backward):
    values = trained(
        lambda p, t: LOSSES[loss](p, t, reduction=reduction), way=way, backward=backward
    )
    assert values == {"loss": pytest.approx(LOSSES[loss](SCORES, TOKENS).item())}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "loss",
    [
        *(MASKED[name] for name in ("divided", "by a number", "picked", "penalty", "reciprocal")),
        *BY_HAND.values(),
    ],
)
def test_a_mean_that_is_taken_by_hand(loss, way):
    assert trained(loss, way=way) == {"loss": pytest.approx(loss(SCORES, TOKENS).item())}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "options", [{}, {"ignore_index": 0}, {"weight": torch.arange(1.0, 5.0)}], ids=str
)
def test_a_class_for_each_sample(options, way):
    def loss(p, t):
        return F.cross_entropy(p, t, **options)

    values = trained(loss, oo.Accuracy(), oo.Loss(), oo.F1(4), pairs=FIRSTS, way=way)
    counted = FIRST[1] != options.get("ignore_index", -100)
    predicted, targets = FIRST[0].argmax(1)[counted], FIRST[1][counted]
    classes = sorted({*predicted.tolist(), *targets.tolist()} - {options.get("ignore_index")})
    assert values == pytest.approx(
        {
            "loss": loss(*FIRST).item(),
            "accuracy": (predicted == targets).double().mean().item(),
            "f1": f1_score(targets, predicted, labels=classes, average="macro"),
        }
    )


@pytest.mark.parametrize("positions", [4, 6], ids=["as many as classes", "more"])
@pytest.mark.parametrize("loss", ["ignoring", "filled", "shifted"])
def test_accuracy_meets_the_targets_as_the_loss_did(loss, positions):
    shift, scores, tokens = int(loss == "shifted"), SCORES[:, :positions], TOKENS[:, :positions]
    pairs = [(p[:, :positions], t[:, :positions]) for p, t in PAIRS]
    right = (scores[:, : positions - shift].argmax(2) == tokens[:, shift:])[tokens[:, shift:] > 0]
    values = trained(LOSSES[loss], oo.Accuracy(), pairs=pairs)
    assert values == {"accuracy": right.double().mean().item()}


def test_as_many_positions_as_classes_need_class_dim_if_no_loss_shows_it():
    context = {"predictions": SCORES[:, :4], "targets": TOKENS[:, :4]}
    with pytest.raises(ValueError, match="class_dim=1 or class_dim=-1"):
        oo.ObserverList(oo.Accuracy()).end_batch(1, None, context)


def test_another_heads_padding_is_not_left_out():
    obs = oo.ObserverList(oo.Accuracy())
    for scores, tokens in obs.batches(PAIRS):
        LOSSES["ignoring"](scores, tokens)
        obs.record(predictions=torch.eye(2), targets=torch.tensor([0, 0]))
    assert obs.value() == {"accuracy": 0.5}


def test_micro_batches_that_are_recorded_as_one():
    obs = oo.ObserverList(oo.Loss())
    for pairs in obs.batches([PAIRS[:1], PAIRS[1:]]):
        total, count = 0.0, sum((t > 0).sum().item() for _, t in pairs)
        for p, t in pairs:
            (loss := LOSSES["ignoring"](p.clone().requires_grad_(), t)).backward()
            total += loss.item() * (t > 0).sum().item() / count
        obs.record(loss=total)
    assert obs.value() == {"loss": pytest.approx(LOSSES["ignoring"](SCORES, TOKENS).item())}


def test_a_loop_that_tells_of_its_start_only_with_its_first_batch():
    def loss_of(name):
        obs = oo.ObserverList(oo.Loss())
        for step, (p, t) in enumerate(PAIRS[::-1], 1):
            (loss := LOSSES[name](p.clone().requires_grad_(), t)).backward()
            obs.end_batch(step, (p, t), {"loss": loss})
        obs.end_train()
        return obs.value()["loss"]

    assert loss_of("ignoring") == pytest.approx(LOSSES["ignoring"](SCORES, TOKENS).item())
    with pytest.raises(ValueError, match="start_train"):
        loss_of("weighted")


def test_a_plain_mean_needs_the_probes_for_one_batch_and_any_loss_only_while_the_loop_runs():
    def loss(p, t, **options):
        patched.append(torch.autograd.backward is not own)
        return F.cross_entropy(p, t, **options)

    own, patched = torch.autograd.backward, []
    trained(loss, pairs=FIRSTS)
    trained(lambda p, t: loss(p, t, weight=torch.ones(4)), pairs=FIRSTS)
    assert patched == [True, False, False, False] + [True] * 4
    assert torch.autograd.backward is own


def test_weighing_a_plain_mean_takes_one_call_a_step():
    calls, obs = [], oo.ObserverList(oo.Loss(), oo.Accuracy())
    for step, (p, t) in enumerate(obs.batches(FIRSTS)):
        (loss := F.cross_entropy(p.clone().requires_grad_(), t)).backward()
        obs.record(loss=loss, predictions=p)
        if step == 1:
            sys.setprofile(lambda f, event, _: event == "call" and calls.append(f.f_code))
    sys.setprofile(None)
    assert len([code for code in calls if "/losses/" in code.co_filename]) <= 4


def test_weighing_waits_for_no_device(device_waits):
    obs, before = oo.ObserverList(oo.Loss()), Remote.reads
    for pair in obs.batches(PAIRS):
        p, t = remote(dict(enumerate(pair))).values()
        (loss := LOSSES["weighted"](p.requires_grad_(), t)).backward()
        obs.record(loss=loss)
    assert Remote.reads == before
    assert obs.value() == {"loss": pytest.approx(LOSSES["weighted"](SCORES, TOKENS).item())}
