"""The wrappers, `Validation` and `observe` give a loss the value that it has over all samples."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import olympus_obs as oo
from tests.devices import Remote, remote
from tests.validation.test_counting import BY_HAND, LOSSES, MASKED, SCORES, TOKENS, errors

pytestmark = pytest.mark.usefixtures("small_heap")

IGNORING, VALUES = LOSSES["ignoring"], LOSSES["values"]
LOADER = DataLoader(
    TensorDataset(SCORES, TOKENS), batch_sampler=[range(5), range(5, 7), [7], range(8, 12)]
)


def divergence(p):
    mean, log_variance = p[:, 0], p[:, 1]
    return -0.5 * torch.sum(1 + log_variance - mean.pow(2) - log_variance.exp())


def autoencoder(p, t):
    return F.binary_cross_entropy(p[..., 0].sigmoid(), t / 3, reduction="sum") + divergence(p)


def added_in_place(p, t):
    loss = IGNORING(p, t)
    loss += 0.3 * F.cross_entropy(p[:, 0], t[:, 0])
    return loss


def masked(each, kept):
    return (each * kept).sum() / kept.sum()


LOG_VARIANCES = torch.tensor([0.3, -0.2], requires_grad=True)
#: Each is a mean as it stands.
MEANS = {
    **{name: loss for name, loss in LOSSES.items() if name != "ctc"},
    **{f"{name}, by hand": loss for name, loss in BY_HAND.items()},
    **MASKED,
    "smoothed": lambda p, t: IGNORING(p, t, label_smoothing=0.1),
    "root": lambda p, t: VALUES(p, t).sqrt(),
    "root with a floor": lambda p, t: (errors(p, t).square().mean() + 1e-3) ** 0.5,
    "root of a masked mean": lambda p, t: 2 * MASKED["divided"](p, t).sqrt(),
    "root and a mean": lambda p, t: VALUES(p, t).sqrt() + IGNORING(p, t),
    "in decibels": lambda p, t: -10 * torch.log10(1 / VALUES(p, t)),
    "logarithm of a root": lambda p, t: 20 * (9 / VALUES(p, t).sqrt()).log10() + IGNORING(p, t),
    "logarithm of two means": lambda p, t: (1 + VALUES(p, t) + IGNORING(p, t)).log(),
    "focal of the mean": lambda p, t: (1 - (-(each := IGNORING(p, t))).exp()) ** 2 * each,
    "free bits": lambda p, t: IGNORING(p, t) + p.square().mean().clamp(min=1.05),
    "flooded": lambda p, t: (IGNORING(p, t) - 1.7).abs() + 1.7,
    "ratio of means": lambda p, t: VALUES(p, t) / p.abs().mean(),
    "learned weights": lambda p, t: (
        (-LOG_VARIANCES[0]).exp() * IGNORING(p, t) + VALUES(p, t) / LOG_VARIANCES[1].exp()
    ),
    "two masks": lambda p, t: masked(errors(p, t), t > 0) + 2 * masked(p[..., 0] ** 2, t == 1),
    "a mask and none": lambda p, t: (1 - p.tanh()).mean() + masked(unreduced(p, t), t > 0),
    "picked twice": lambda p, t: errors(p, t)[t > 0].mean() - p.sigmoid().log()[t < 3].mean(),
    "filled twice": lambda p, t: (
        errors(p, t).masked_fill(t == 0, 0).sum() / (t > 0).sum()
        + torch.where(t > 1, p[..., 0].square(), 0).sum() / (t > 1).sum()
    ),
    "policy, value and entropy": lambda p, t: (
        masked(-torch.min(p[..., 0].exp(), p[..., 1].clamp(0, 1)), t > 0)
        + 0.5 * masked(errors(p, t).square(), t > 1)
        + 0.01 * (p.softmax(2) * p.log_softmax(2)).sum(-1).mean()
    ),
    "four heads": lambda p, t: sum(
        F.cross_entropy(p.mT * k, t, ignore_index=k % 2 * 3) for k in range(1, 5)
    ),
    "two heads": added_in_place,
    "less an entropy": lambda p, t: IGNORING(p, t) - 0.1 * p.softmax(2).log().mean(),
    "a mean less another": lambda p, t: errors(p, t).mean() - IGNORING(p, t) / 2,
    "stacked": lambda p, t: torch.stack([IGNORING(p, t), VALUES(p, t)]).mean(),
    "distilled": lambda p, t: (
        IGNORING(p, t) + F.kl_div(p.log_softmax(2), p.flip(1).softmax(2), reduction="batchmean")
    ),
    "by the mask's mean": lambda p, t: (errors(p, t) * (t > 0)).mean() / (t > 0).float().mean(),
    "by a dot product": lambda p, t: (
        errors(p, t).flatten() @ (t > 0).flatten().to(p) / (t > 0).sum()
    ),
    "by einsum": lambda p, t: torch.einsum("ij,ij->", errors(p, t), (t > 0).to(p)) / (t > 0).sum(),
    "by a norm": lambda p, t: (errors(p, t) * (t > 0)).norm(1) / (t > 0).sum(),
    "a norm as a penalty": lambda p, t: IGNORING(p, t) + 0.1 * LOG_VARIANCES.norm(p=1),
    "ragged rows": lambda p, t: torch.cat([*map(torch.masked_select, errors(p, t), t > 0)]).mean(),
    "by a reciprocal": lambda p, t: (errors(p, t) * (t > 0)).sum() * (1 / (t > 0).sum()),
    "without NaNs": lambda p, t: (errors(p, t) + torch.where(t > 0, 0, torch.nan)).nanmean(),
    "normalized and filled": lambda p, t: (
        (errors(p, t) * (t > 0).div((t > 0).float().mean())).masked_fill(t == 0, 0).mean()
    ),
    "means a sample": lambda p, t: (
        VALUES(p, t, reduction="none").sum(1) + p.square().sum((1, 2))
    ).mean(),
    "signed weights": lambda p, t: (errors(p, t) * (t - 1.5)).sum() / len(t),
    "autoencoder a sample": lambda p, t: autoencoder(p, t) / len(t),
    "position by position": lambda p, t: sum(map(F.cross_entropy, p.unbind(1), t.unbind(1))) / 6,
    "sample by sample": lambda p, t: sum(map(IGNORING, p.split(1), t.split(1))) / len(t),
}
#: Each with what makes a mean of it.
SUMS = {
    "summed": (lambda p, t: IGNORING(p, t, reduction="sum"), LOSSES["ignoring"]),
    "half a sum": (lambda p, t: 0.5 * VALUES(p, t, reduction="sum"), lambda *a: VALUES(*a) / 2),
    "summed by hand": (lambda p, t: errors(p, t).sum(), lambda p, t: errors(p, t).mean()),
    "masked sum": (
        lambda p, t: (errors(p, t) * (t > 0)).sum(),
        lambda p, t: errors(p, t)[t > 0].sum() / len(t),
    ),
    "times the size": (lambda p, t: IGNORING(p, t) * len(t), IGNORING),
    "times the count": (lambda p, t: IGNORING(p, t) * (t > 0).sum().item(), IGNORING),
    "two means times the size": (lambda p, t: added_in_place(p, t) * len(t), added_in_place),
    "by the usual size": (lambda p, t: errors(p, t).sum() / 5, lambda *a: 6 * errors(*a).mean()),
    "autoencoder": (autoencoder, MEANS["autoencoder a sample"]),
}
FORMS = {name: (loss, loss) for name, loss in MEANS.items()} | SUMS


def wrapped(loss_fn, read=lambda loss: loss, parts=1, batches=LOADER):
    obs = oo.ObserverList(oo.Loss())
    for p, t in obs.batches(batches):
        ((loss := loss_fn(p.requires_grad_(), t)) / parts).backward()
        obs.record(loss=read(loss))
    obs.end_train()
    return obs.value()["loss"]


def validated(loss_fn):
    obs = oo.ObserverList(oo.Validation(LOADER, step=lambda batch: {"loss": loss_fn(*batch)}))
    obs.end_epoch(1)
    return obs.value()["validation_loss"]


def observed(loss_fn, parts=1, batches=LOADER):
    shift = torch.nn.Parameter(torch.zeros(()))
    optimizer, obs = torch.optim.SGD([shift], lr=0), oo.ObserverList(oo.Loss())
    with oo.observe(obs):
        for step, (p, t) in enumerate(batches, 1):
            loss = loss_fn(p + shift, t)
            (loss / parts if parts > 1 else loss).backward()
            if step % parts == 0:
                optimizer.step()
                optimizer.zero_grad()
    return obs.value().get("loss")


@pytest.mark.parametrize("form", FORMS)
def test_all_ways_in_give_the_loss_of_all_samples(form):
    loss_fn, mean = FORMS[form]
    values = {
        "wrappers": wrapped(loss_fn),
        "wrappers, a number": wrapped(loss_fn, torch.Tensor.item),
        "wrappers, accumulating": wrapped(loss_fn, torch.Tensor.item, 3),
        "validation": validated(loss_fn),
        "observe": observed(loss_fn),
    }
    expected = mean(SCORES, TOKENS).item()
    assert values == pytest.approx(dict.fromkeys(values, expected), rel=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_an_unedited_loop_that_accumulates_gives_that_loss_or_none(form):
    loss_fn, mean = FORMS[form]
    expected = pytest.approx(mean(SCORES, TOKENS).item(), rel=1e-5)
    assert observed(loss_fn, 2) in (expected, None)


@pytest.mark.parametrize(
    "form",
    [
        *("two means", "root", "divided", "dice", "summed", "autoencoder", "distilled", "stacked"),
        *("two masks", "focal of the mean", "in decibels", "learned weights", "times the size"),
    ],
)
def test_weighing_waits_for_no_device(form, device_waits):
    (loss_fn, mean), obs, before = FORMS[form], oo.ObserverList(oo.Loss()), Remote.reads
    for pair in obs.batches(LOADER):
        p, t = remote(dict(enumerate(pair))).values()
        (loss := loss_fn(p.requires_grad_(), t)).backward()
        obs.record(loss=loss)
    assert Remote.reads == before
    assert obs.value() == {"loss": pytest.approx(mean(SCORES, TOKENS).item(), rel=1e-5)}


def test_terms_that_cannot_be_told_apart_give_the_loss_only_if_they_weigh_alike():
    def values(other):
        obs = oo.ObserverList(oo.Loss())
        for p, t in obs.batches(LOADER):
            (loss := loss_fn(p.requires_grad_(), t, other)).backward()
            obs.record(loss=loss)
        return obs.value()

    def loss_fn(p, t, other):  # No graph keeps the constants.
        return masked(1 - p[..., 0], t > 0) + masked(2 + p[..., 1], t > other)

    assert values(0) == {"loss": pytest.approx(loss_fn(SCORES, TOKENS, 0).item())}
    by_batch = sum(loss_fn(p, t, 1).item() * len(t) for p, t in LOADER) / len(TOKENS)
    assert values(1) == {"loss_by_batch": pytest.approx(by_batch)}


@pytest.mark.parametrize("form", ["ignoring", "divided"])
def test_a_compiled_loss_weighs_what_it_counted(form):
    compiled = torch.compile(MEANS[form], backend="aot_eager", dynamic=True)
    batches = [(p, t) for p, t in LOADER if len(t) > 1]
    expected = MEANS[form](*map(torch.cat, zip(*batches, strict=True))).item()
    assert wrapped(compiled, batches=batches) == pytest.approx(expected)
    assert observed(compiled, batches=batches) == pytest.approx(expected)


def test_a_short_group_of_sums_that_are_divided_by_their_own_counts():
    shift = torch.nn.Parameter(torch.zeros(()))
    optimizer, obs = torch.optim.SGD([shift], lr=0), oo.ObserverList(oo.Loss())
    with oo.observe(obs):
        for step, (p, t) in enumerate(LOADER, 1):
            (IGNORING(p + shift, t, reduction="sum") / (t > 0).sum() / 3).backward()
            if step >= 3:
                optimizer.step()
                optimizer.zero_grad()
    assert obs.value()["loss"] == pytest.approx(IGNORING(SCORES, TOKENS).item())


def test_a_group_that_has_the_last_epochs_leftovers():
    shift = torch.nn.Parameter(torch.zeros(()))
    optimizer, obs = torch.optim.SGD([shift], lr=0), oo.ObserverList(oo.Loss(), oo.Scalars())
    with oo.observe(obs):
        for _ in range(2):
            for step, (p, t) in enumerate(LOADER, 1):
                (IGNORING(p + shift, t) / 3).backward()
                if step % 3 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
    assert obs.value() == {"loss": pytest.approx(IGNORING(SCORES, TOKENS).item()), "lr": 0}


def test_a_loop_over_positions_is_not_taken_for_heads_once_its_length_has_changed():
    def loss_fn(p, t):
        pairs = zip(p.unbind(1), t.unbind(1), strict=True)
        return sum(F.cross_entropy(*pair, ignore_index=0) for pair in pairs) / t.shape[1]

    tokens = TOKENS.index_fill(0, torch.tensor([0, 4, 8]), 1)
    batches = [(SCORES[i : i + 4, :n], tokens[i : i + 4, :n]) for i, n in ((0, 6), (4, 4), (8, 6))]
    expected = pytest.approx(sum(loss_fn(*batch).item() for batch in batches) / 3)
    assert observed(loss_fn, batches=batches) == expected
    assert wrapped(loss_fn, batches=batches) == expected


def unreduced(p, t):
    return F.cross_entropy(p.flatten(0, 1), t.flatten(), reduction="none").view(t.shape)


@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize(
    "reduce",
    [
        lambda each, kept: (each * kept).sum() / kept.sum(),
        lambda each, kept: (kept.float() * each).mean(),
        lambda each, kept: each[kept].mean(),
        lambda each, kept: (each.masked_fill(~kept, 0).sum(1) / kept.sum(1)).mean(),
    ],
)
def test_accuracy_leaves_out_the_padding_that_a_mask_hides_from_the_loss(reduce, shift):
    def loss_fn(p, t):
        return reduce(unreduced(p[:, : 6 - shift], t[:, shift:]), t[:, shift:] > 0)

    validation = oo.Validation(LOADER, model=torch.nn.Identity(), loss_fn=loss_fn)
    obs, targets = oo.ObserverList(oo.Accuracy(), validation), TOKENS[:, shift:]
    for _ in obs.epochs(1):
        for p, t in obs.batches(LOADER):
            loss_fn(p.requires_grad_(), t).backward()
            obs.record(predictions=p)
    right = (SCORES[:, : 6 - shift].argmax(2) == targets)[targets > 0].double().mean().item()
    assert (obs.value()["accuracy"], obs.value()["validation_accuracy"]) == (right, right)


@pytest.mark.parametrize(
    "rows", [unreduced, lambda p, t: F.cross_entropy(p.mT, t, reduction="none")]
)
def test_accuracy_of_flattened_sequences_leaves_out_what_a_mask_hides(rows):
    def step(batch):
        p, t = batch
        loss = masked(rows(p, t), t > 0)
        return {"loss": loss, "predictions": p.flatten(0, 1), "targets": t.flatten()}

    obs = oo.ObserverList(oo.Accuracy(), oo.Validation(LOADER, step=step))
    for _ in obs.epochs(1):
        for p, t in obs.batches(LOADER):
            (context := step((p.requires_grad_(), t)))["loss"].backward()
            obs.record(**context)
    right = (SCORES.argmax(2) == TOKENS)[TOKENS > 0].double().mean().item()
    assert (obs.value()["accuracy"], obs.value()["validation_accuracy"]) == (right, right)


def test_an_unedited_loop_may_have_as_many_positions_as_classes():
    shift = torch.nn.Parameter(torch.zeros(()))
    optimizer, obs = torch.optim.SGD([shift], lr=0), oo.ObserverList(oo.Accuracy())
    with oo.observe(obs):
        for p, t in LOADER:
            IGNORING(p[:, :4] + shift, t[:, :4]).backward()
            optimizer.step()
    right = (SCORES.argmax(2) == TOKENS)[:, :4][TOKENS[:, :4] > 0]
    assert obs.value()["accuracy"] == right.double().mean().item()
