import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import olympus_obs as oo
from tests.support import feed, value_of


def test_a_short_batch_weighs_less():
    batches = [{"loss": loss, "batch_size": size} for loss, size in ((1, 4), (1, 4), (4, 2))]
    assert value_of(oo.Loss(), *batches) == {"loss": 1.6}


@pytest.mark.parametrize(
    ("dtype", "loss", "count"), [(torch.bfloat16, 1.0, 1000), (torch.float16, 1000.0, 100)]
)
def test_half_precision_is_summed_in_64_bits(dtype, loss, count):
    assert value_of(oo.Loss(), *[{"loss": torch.tensor(loss, dtype=dtype)}] * count) == {
        "loss": loss
    }


def test_a_reused_buffer_is_read_at_once():
    obs, buffer = oo.ObserverList(oo.Loss()), torch.zeros(())
    for number in (1, 2, 3):
        feed(obs, {"loss": buffer.fill_(number)})
    assert obs.value() == {"loss": 2.0}


@pytest.mark.parametrize(
    "loss",
    [2, 2.0, np.float32(2), np.array([2.0]), torch.ones(1, 1, requires_grad=True) * 2],
    ids=repr,
)
def test_a_loss_may_be_any_kind_of_scalar(loss):
    value = value_of(oo.Loss(), {"loss": loss})["loss"]
    assert (value, type(value)) == (2.0, float)


def test_a_nan_shows_and_does_not_outlive_its_window():
    obs = oo.ObserverList(oo.Loss(), oo.Loss(name="recent", window=2))
    feed(obs, {"loss": 2}, {"loss": math.nan}, {"loss": 4}).end_epoch(1)
    assert all(map(math.isnan, obs.value().values()))
    assert feed(obs, *[{"loss": 1}] * 3).value() == {"loss": 1.0, "recent": 1.0}


def test_tokens_weigh_the_loss_and_weight_zero_adds_nothing():
    batches = [{"loss": 1, "tokens": 3}, {"loss": math.nan, "tokens": 0}, {"loss": 5, "tokens": 1}]
    assert value_of(oo.Loss(), *batches) == {"loss": 2.0}
    assert value_of(oo.Loss(), batches[1]) == {}
    assert value_of(oo.Perplexity(), *batches) == {"perplexity": math.exp(2)}
    assert value_of(oo.Perplexity(), {"loss": 1e4}) == {"perplexity": math.inf}


def test_perplexity_from_logits_leaves_padding_out():
    logits, targets = torch.randn(6, 5, 7), torch.randint(7, (6, 5))
    targets[:3, 2:] = targets[5] = -100
    batches = [
        {"predictions": p[None], "targets": t[None]} for p, t in zip(logits, targets, strict=True)
    ]
    expected = F.cross_entropy(logits.double().transpose(1, 2), targets).exp().item()
    value = value_of(oo.Perplexity(class_dim=-1), *batches)
    assert value == {"perplexity": pytest.approx(expected)}


@pytest.mark.parametrize(
    ("method", "expected"),
    [("mean", 4.5), ("sum", 12), ("min", 1), ("max", 9), ("median", 2), ("last", 2)],
)
def test_scalar_methods(method, expected):
    batches = [{"x": 1}, {}, {"x": 9, "batch_size": 3}, {"x": 2, "batch_size": 4}]
    assert value_of(oo.Scalar("x", method), *batches) == {"x": expected}


def test_a_scalar_that_never_came_warns():
    obs = feed(oo.ObserverList(oo.Scalar("grad_norm")), {"gradient_norm": 1})
    with pytest.warns(oo.ObserverWarning, match="'grad_norm'.*gradient_norm"):
        obs.end_train()


@pytest.mark.parametrize(
    ("context", "error", "message"),
    [
        ({"los": 1}, KeyError, "Loss needs 'loss'.*has los"),
        ({"loss": torch.ones(4)}, ValueError, r"Loss.*scalar.*\(4,\).*mean"),
        ({"loss": "1"}, TypeError, "Loss.*number"),
    ],
)
def test_a_bad_loss_is_named_and_the_list_stays_usable(context, error, message):
    obs = feed(oo.ObserverList(oo.Loss()), {"loss": 1})
    with pytest.raises(error, match=message):
        feed(obs, context)
    assert feed(obs, {"loss": 3}).value() == {"loss": 2}


def test_bad_options_are_named():
    with pytest.raises(ValueError, match="Scalar has no method 'avg'"):
        oo.Scalar("x", "avg")
    with pytest.raises(ValueError, match=r"Loss.*window"):
        oo.Loss(window=0)


def test_the_state_of_another_method_is_refused():
    state = feed(oo.ObserverList(oo.Scalar("x", "min")), {"x": 1}).state_dict()
    with pytest.raises(ValueError, match="of 'min', not of 'max'"):
        oo.ObserverList(oo.Scalar("x", "max")).load_state_dict(state)


def test_a_loss_counts_alike_as_a_tensor_and_as_a_number():
    obs = oo.ObserverList(oo.Loss(), oo.Scalar("loss", name="plain"))
    for size, loss in enumerate([torch.tensor(0.3), 0.7, torch.tensor([2]), torch.tensor(5)], 1):
        obs.end_batch(size, None, {"loss": loss, "batch_size": size})
    assert obs.value()["loss"] == obs.value()["plain"] == pytest.approx(2.77)


def test_a_name_with_no_number_in_an_epoch_or_an_interval_is_absent(tmp_path):
    obs = oo.ObserverList(oo.Scalars(), oo.Scalar("kl"), oo.Logger(tmp_path, interval=2))
    recorded = [{"a": 1.0, "b": 2.0, "kl": 3.0}, {"b": 4.0}, {}, {"a": 5}]
    for epoch in obs.epochs(4):
        for _ in obs.batches(range(2)):
            obs.record(loss=0.0, **recorded[epoch - 1])
    for kind in ("step", "epoch"):
        rows = [row for row in oo.read_log(tmp_path) if row["kind"] == kind]
        assert [{k: row[k] for k in ("a", "b", "kl") if k in row} for row in rows] == recorded
