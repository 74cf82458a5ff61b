"""A recorded loss counts as over all samples at once, and the metrics line up as it did."""

import gc
import sys

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import f1_score
from torch.utils.data import DataLoader, TensorDataset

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


@pytest.mark.parametrize("way", ["tensor", "item"])
@pytest.mark.parametrize("loss", ["ignoring", "weighted", "picked values"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_loop_that_tells_of_its_start_only_with_its_first_batch(loss, reduction, way):
    obs = oo.ObserverList(oo.Loss())
    for step, (p, t) in enumerate(PAIRS[::-1], 1):
        (value := LOSSES[loss](p.clone().requires_grad_(), t, reduction=reduction)).backward()
        obs.end_batch(step, (p, t), {"loss": WAYS[way](value)})
    obs.end_train()
    assert obs.value()["loss"] == pytest.approx(LOSSES[loss](SCORES, TOKENS).item())


def test_a_list_that_waits_for_its_loop_lets_go_of_torch_when_another_loop_runs():
    own, waiting = torch.autograd.backward, oo.ObserverList(oo.Loss())
    for _ in range(64):
        torch.ones((), requires_grad=True).exp().backward()
    assert torch.autograd.backward is own and not waiting.value()


def test_micro_batches_whose_shares_are_recorded_as_their_sum():
    obs = oo.ObserverList(oo.Loss())
    for pairs in obs.batches([PAIRS[:2], PAIRS[2:]]):
        losses = [MASKED["divided"](p.clone().requires_grad_(), t) / 2 for p, t in pairs]
        for loss in losses:
            loss.backward()
        obs.record(loss=sum(loss.detach() for loss in losses))
    assert obs.value() == {"loss": pytest.approx(MASKED["divided"](SCORES, TOKENS).item())}


def test_class_weights_from_the_middle_of_an_epoch_on():
    obs, weights = oo.ObserverList(oo.Loss(window=2)), torch.arange(1.0, 5.0)
    for step, (p, t) in enumerate(obs.batches(FIRSTS)):
        (
            loss := F.cross_entropy(p.clone().requires_grad_(), t, weights if step else None)
        ).backward()
        obs.record(loss=loss)
    assert obs.value()["loss"] == pytest.approx(F.cross_entropy(*(a[3:] for a in FIRST), weights))


def test_a_padded_cross_entropy_of_the_batchs_own_targets_needs_the_probes_for_one_batch():
    def loss(p, t):
        patched.append(torch.autograd.backward is not own)
        return F.cross_entropy(p.flatten(0, 1), t.flatten(), ignore_index=0)

    own, patched = torch.autograd.backward, []
    values = trained(loss, oo.Loss(), oo.Accuracy())
    assert patched == [True, False, False, False]
    right = (SCORES.argmax(2) == TOKENS)[TOKENS > 0].double().mean().item()
    assert values == pytest.approx({"loss": loss(SCORES, TOKENS).item(), "accuracy": right})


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


@pytest.mark.parametrize(("is_observed", "most"), [(False, 3), (True, 0)])
def test_micro_batches_leave_few_rows_of_a_large_vocabulary_behind(is_observed, most):
    shift, obs = torch.nn.Parameter(torch.zeros(5003)), oo.ObserverList(oo.Loss(), oo.Accuracy())
    with oo.observe(obs) if is_observed else obs:
        for _ in range(10):
            F.cross_entropy(torch.randn(32, 5003) + shift, torch.arange(32)).backward()
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        assert sum(each.shape[1:] == (5003,) for each in tensors) == most
        if not is_observed:
            obs.end_batch(1, None, {"loss": 1.0, "predictions": SCORES[:, 0], "targets": FIRST[1]})


def test_weighing_waits_for_no_device(device_waits):
    obs, before = oo.ObserverList(oo.Loss()), Remote.reads
    for pair in obs.batches(PAIRS):
        p, t = remote(dict(enumerate(pair))).values()
        (loss := LOSSES["weighted"](p.requires_grad_(), t)).backward()
        obs.record(loss=loss)
    assert Remote.reads == before
    assert obs.value() == {"loss": pytest.approx(LOSSES["weighted"](SCORES, TOKENS).item())}


@pytest.mark.parametrize("loss", ["ignoring", "weighted", "picked values", "values"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_an_unedited_script_has_the_same_loss(loss, reduction):
    shift = torch.nn.Parameter(torch.zeros(()))
    optimizer, obs = torch.optim.SGD([shift], lr=0), oo.ObserverList(oo.Loss())
    with oo.observe(obs):
        for p, t in DataLoader(TensorDataset(SCORES, TOKENS), 5):
            optimizer.zero_grad()
            LOSSES[loss](p + shift, t, reduction=reduction).backward()
            optimizer.step()
    assert obs.value()["loss"] == pytest.approx(LOSSES[loss](SCORES, TOKENS).item())


def test_a_padded_loss_resumes_to_the_same_bits():
    def run(obs, pairs):
        if not obs.clock.batch:
            obs.start_train()
        for p, t in pairs:
            (loss := F.cross_entropy(p.clone().requires_grad_(), t, ignore_index=0)).backward()
            obs.end_batch(obs.clock.batch + 1, (p, t), {"loss": loss})
        return obs

    first, resumed = run(oo.ObserverList(oo.Loss()), FIRSTS[:2]), oo.ObserverList(oo.Loss())
    resumed.load_state_dict(first.state_dict())
    for obs in (first, resumed):
        run(obs, FIRSTS[2:]).end_train()
    assert first.value() == resumed.value()
    assert first.value()["loss"] == pytest.approx(F.cross_entropy(*FIRST, ignore_index=0).item())


def test_class_weights_from_a_later_epoch_on():
    obs, weights = oo.ObserverList(oo.Loss()), torch.arange(1.0, 5.0)
    for epoch in obs.epochs(2):
        for p, t in obs.batches(FIRSTS):
            loss = F.cross_entropy(p.clone().requires_grad_(), t, weights if epoch == 2 else None)
            loss.backward()
            obs.record(loss=loss)
    assert obs.value() == {"loss": pytest.approx(F.cross_entropy(*FIRST, weights).item())}


def test_a_batch_weighs_the_same_however_many_backward_passes_it_had():
    obs = oo.ObserverList(oo.Loss())
    for step, (p, t) in enumerate(obs.batches([FIRSTS[2]] * 4)):
        for _ in range(3 if step % 2 == 0 else 1):
            F.cross_entropy(p.clone().requires_grad_(), t).backward()
        obs.record(loss=float(step))
    assert obs.value() == {"loss": 1.5}


def test_under_a_gradient_scaler_and_with_a_compiled_loss():
    def scaled(p, t):
        scaler.scale(loss := LOSSES["weighted"](p.requires_grad_(), t)).backward()
        return loss

    scaler, graphs = torch.amp.GradScaler("cpu"), []
    expected = pytest.approx(LOSSES["weighted"](SCORES, TOKENS).item())
    assert trained(scaled, way="item", backward=False) == {"loss": expected}
    compiled = torch.compile(F.cross_entropy, backend=lambda g, _: graphs.append(g) or g.forward)
    values = trained(compiled, pairs=[FIRSTS[2]] * 4)
    assert (len(graphs), values["loss"]) == (1, pytest.approx(F.cross_entropy(*FIRSTS[2]).item()))
