"""A read pays for what is new, and still gives the value of the whole window."""

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, roc_auc_score

import olympus_obs as oo
from olympus_obs.stats import scalars
from olympus_obs.stats.samples import Samples
from olympus_obs.stats.series import Series
from tests.support import feed, pair


@pytest.mark.parametrize("window", [1, 5, 64, 100])
def test_a_moving_window_at_every_step(window):
    obs = oo.ObserverList(oo.Loss(window=window), oo.Scalar("loss", "median", window, name="mid"))
    losses = np.arange(300.0) ** 2 % 101
    for step, loss in enumerate(losses, 1):
        recent = losses[:step][-window:]
        assert feed(obs, {"loss": loss}).value() == {
            "loss": recent.mean(),
            "mid": np.median(recent),
        }


def test_a_read_of_a_long_window_merges_little(monkeypatch):
    merges, merge = [], scalars.Mean.merge
    monkeypatch.setattr(scalars.Mean, "merge", lambda *both: merges.append(1) or merge(*both))
    obs = oo.ObserverList(oo.Loss(window=100_000))
    for _ in range(400):
        feed(obs, *[{"loss": 1.0}] * 5).value()
    assert len(merges) < 4 * 2000


def test_rankings_that_are_read_as_they_grow_look_at_each_row_once(monkeypatch):
    rows, result = [], Samples.result

    def noting(self, start=0):
        rows.append(len(self) - start)
        return result(self, start)

    monkeypatch.setattr(Samples, "result", noting)
    random = np.random.default_rng(0)
    targets = random.integers(0, 2, 24_000)
    scores = np.round(random.normal(targets), 2)
    obs = oo.ObserverList(oo.AUROC(window=100_000), oo.AveragePrecision(window="global"))
    for end in range(200, len(scores) + 1, 200):
        values = feed(obs, pair(scores[end - 200 : end], targets[end - 200 : end])).value()
        if end % 6000 == 0:
            expected = [
                f(targets[:end], scores[:end]) for f in (roc_auc_score, average_precision_score)
            ]
            assert list(values.values()) == pytest.approx(expected, rel=1e-12)
    assert sum(rows) == 4 * len(scores)


def test_ranks_send_each_kept_sample_once():
    clock, ranks, sent = oo.ObserverList().clock, [Series(Samples, "epoch") for _ in range(2)], []

    def merge(*numbers):
        for series, number in zip(ranks, numbers, strict=True):
            if number is not None:
                series.next(clock).add(torch.tensor([number]))
        shares = [series.share() for series in ranks]
        sent.append(sum(len(chunk) for share in shares for chunk in share.window["host"]))
        for rank, series in enumerate(ranks):
            series.receive(shares, rank)
        first, second = (sorted(series.current().result()) for series in ranks)
        return first if first == second else None

    assert [merge(1, 2), merge(3, None), merge(4, 5)][-1] == [1, 2, 3, 4, 5]
    assert sent == [2, 1, 2]
    ranks[0].load_state_dict(ranks[0].state_dict())
    merge(6, 7)
    assert merge(None, 8) == [1, 2, 3, 4, 5, 6, 7, 8]
    clock.epoch += 1
    assert [merge(9, None), merge(10, 11)] == [[9], [9, 10, 11]]
