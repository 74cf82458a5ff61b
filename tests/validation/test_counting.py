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
    expected = LOSSES[loss](SCORES, TOKENS)
    if (loss, reduction) == ("ctc", "sum"):  # Its mean also divides by each sequence's length.
        expected = ctc(SCORES, TOKENS, reduction="none").mean()
    assert values == {"loss": pytest.approx(expected.item())}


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
def test_a_sum_plus_other_sums_is_a_mean_over_samples(way, add):
    def total(p, t):
        return add(LOSSES["values"](p, t, reduction="sum"), p.square().sum())

    expected = {"loss": pytest.approx(total(SCORES, TOKENS).item() / 12)}
    assert way(total) == expected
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


@pytest.mark.parametrize("metrics", [lambda: [], lambda: [oo.Accuracy(class_dim=-1)]])
@pytest.mark.parametrize("loss", ["shifted", "filled", "ignoring"])
def test_the_metrics_meet_the_targets_as_a_loss_fn_does(loss, metrics):
    shift = int(loss == "shifted")
    right = (SCORES[:, : 6 - shift].argmax(2) == TOKENS[:, shift:])[TOKENS[:, shift:] > 0]
    values = validated(PAIRS, *metrics(), model=nn.Identity(), loss_fn=LOSSES[loss])
    assert values["accuracy"] == right.double().mean().item()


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


def summed_in_pieces(p, t):
    pieces = zip(p.split(4, 1), t.split(4, 1), strict=True)
    return sum(LOSSES["ignoring"](*piece, reduction="sum") for piece in pieces) / (t > 0).sum()


BY_HAND = {
    "shifted": lambda p, t: LOSSES["shifted"](p, t, reduction="none").sum() / (t[:, 1:] > 0).sum(),
    "weighted": lambda p, t: LOSSES["weighted"](p, t, reduction="sum") / t.sum(),
    "pieces": summed_in_pieces,
    "with padding": lambda p, t: LOSSES["ignoring"](p, t, reduction="none").mean(),
}


@pytest.mark.parametrize("way", [by_model, by_step])
@pytest.mark.parametrize("loss", BY_HAND)
def test_the_mean_of_a_cross_entropy_that_is_taken_by_hand(way, loss):
    assert way(BY_HAND[loss]) == {"loss": pytest.approx(BY_HAND[loss](SCORES, TOKENS).item())}


class Labelled(Own):
    def forward(self, x, labels):
        return {"logits": x, "loss": self.loss(x, labels)}


@pytest.mark.parametrize(
    "reduce", [torch.mean, lambda each: ((1 - (-each).exp()) ** 2 * each).mean()]
)
def test_class_weights_do_not_weigh_a_mean_over_samples(reduce):
    def loss(x, labels):
        return reduce(F.cross_entropy(x, labels, torch.arange(1.0, 5.0), reduction="none"))

    values = validated(
        [{"x": p[:, 0], "labels": t[:, 0]} for p, t in PAIRS], oo.Loss(), model=Labelled(loss)
    )
    assert values == {"loss": pytest.approx(loss(SCORES[:, 0], TOKENS[:, 0]).item())}


@pytest.mark.parametrize("order", [1, -1], ids=["unpadded first", "padded first"])
def test_a_model_that_takes_the_mean_by_hand_leaves_out_its_own_padding(order):
    batches = [{"x": p, "labels": t} for p, t in PAIRS[::order]]
    right = (SCORES[:, :-1].argmax(2) == TOKENS[:, 1:])[TOKENS[:, 1:] > 0].double().mean().item()
    expected = {"loss": LOSSES["shifted"](SCORES, TOKENS).item(), "accuracy": right}
    assert validated(batches, model=Labelled(BY_HAND["shifted"])) == pytest.approx(expected)


def test_no_accuracy_is_given_for_only_the_batches_that_could_be_lined_up():
    alike = {"x": torch.zeros(1, 6, 4), "labels": TOKENS[:1]}  # Any shift gives the same loss.
    batches = [alike, {"x": SCORES, "labels": TOKENS}]
    with pytest.warns(oo.ObserverWarning, match="gives no accuracy"):
        assert list(validated(batches, model=Labelled(BY_HAND["shifted"]))) == ["loss"]


def assigned(t):
    t = t.clone()
    t[t == 0] = -100
    return t


@pytest.mark.parametrize(
    "fill", [assigned, lambda t: t.masked_fill(t == 0, -100), lambda t: torch.where(t > 0, t, -100)]
)
@pytest.mark.parametrize("shift", [0, 1])
def test_a_model_that_masks_its_labels_when_the_first_batch_has_no_padding(fill, shift):
    def loss(p, t):
        return F.cross_entropy(p[:, : 6 - shift].flatten(0, 1), fill(t)[:, shift:].flatten())

    targets = TOKENS[:, shift:]
    right = (SCORES[:, : 6 - shift].argmax(2) == targets)[targets > 0].double().mean().item()
    values = validated([{"x": p, "labels": t} for p, t in PAIRS], model=Labelled(loss))
    assert values == pytest.approx({"loss": loss(SCORES, TOKENS).item(), "accuracy": right})


@WAYS
@pytest.mark.parametrize("function", [F.l1_loss, F.mse_loss, F.huber_loss])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_loss_with_a_weight_for_each_item(way, function, reduction):
    def loss(p, t, **options):
        return function(p.sum(2), t.float(), weight=t / 2, **options)

    values = way(lambda p, t: loss(p, t, reduction=reduction))
    assert values == {"loss": pytest.approx(loss(SCORES, TOKENS).item())}


def errors(p, t):
    return (p.sum(2) - t).abs()


MASKED = {
    "divided": lambda p, t: (errors(p, t) * (t > 0)).sum() / (t > 0).sum(),
    "by a number": lambda p, t: 0.5 * torch.sum(errors(p, t) * (t > 0)) / (t > 0).sum().item(),
    "with a floor": lambda p, t: (errors(p, t) * (t > 2)).sum() / (t > 2).sum().clamp(min=1),
    "picked": lambda p, t: errors(p, t)[t > 0].mean(),
    "divided first": lambda p, t: (errors(p, t) * ((t > 0) / (t > 0).sum())).sum(),
    "normalized mask": lambda p, t: (errors(p, t) * ((t > 0) / (t > 0).float().mean())).mean(),
    "mean, then sum": lambda p, t: errors(p, t).mean(0).sum(),
    "reciprocal": lambda p, t: (1 / len(t)) * errors(p, t).sum(),
    "dice": lambda p, t: 1 - 2 * (p[..., 0].abs() * t).sum() / (p.abs().sum() + t.sum()),
    "penalty": lambda p, t: LOSSES["weighted"](p, t) + 0.1 * torch.ones(5, 7).square().sum(),
    "two means": lambda p, t: LOSSES["ignoring"](p, t) + 3 * LOSSES["values"](p, t),
    "one by one": lambda p, t: sum(errors(p, t)[:, 0].unbind()) / len(t),
}


@WAYS
@pytest.mark.parametrize("loss", MASKED)
def test_a_mean_that_is_taken_by_hand_or_has_several_terms(way, loss):
    if (loss, way) == ("one by one", by_loss_fn):
        way = by_model  # Where nothing is seen, a loss_fn weighs its integer targets.
    assert way(MASKED[loss]) == {"loss": pytest.approx(MASKED[loss](SCORES, TOKENS).item())}


@WAYS
def test_a_sum_by_hand_becomes_its_mean(way):
    expected = errors(SCORES, TOKENS).mean().item()
    assert way(lambda p, t: errors(p, t).sum()) == {"loss": pytest.approx(expected)}


@WAYS
def test_a_sum_with_a_mean_added_is_refused(way):
    with pytest.raises(ValueError, match="reduction='mean'"):
        way(lambda p, t: LOSSES["values"](p, t, reduction="sum") + p.mean())


def test_a_transformer_encoder_gives_what_it_gives_untraced():
    def step(batch):
        return {"loss": encoder(batch[0], src_key_padding_mask=batch[1] == 0).square().mean()}

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    encoder.eval()
    with torch.no_grad():
        expected = step((SCORES, TOKENS))
    assert validated([(SCORES, TOKENS)], step=step) == {"loss": expected["loss"].item()}


def test_data_parallel_gives_the_loss_of_the_whole_batch():
    class Halves(nn.DataParallel):
        def forward(self, *inputs, **batch):
            halves = [{key: item.tensor_split(2)[i] for key, item in batch.items()} for i in (0, 1)]
            return {"loss": torch.stack([self.module(**half)["loss"] for half in halves])}

    model = Halves(Labelled(LOSSES["ignoring"]))
    values = validated([{"x": p, "labels": t} for p, t in PAIRS], model=model)
    assert values["loss"] == pytest.approx(LOSSES["ignoring"](SCORES, TOKENS).item())


def test_a_loss_is_copied_before_a_cuda_graph_is_replayed():
    class Replayed(nn.Module):
        output = torch.zeros(())

        def forward(self, x, labels=None):
            self.output.copy_(torch.nan if labels is None else F.cross_entropy(x, labels))
            return x if labels is None else {"loss": self.output}

    x, labels = SCORES[:, 0], TOKENS[:, 0]
    values = validated([{"x": x, "labels": labels}], model=Replayed())
    assert values["loss"] == F.cross_entropy(x, labels).item()
