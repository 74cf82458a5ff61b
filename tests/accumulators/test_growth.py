"""A read pays for what is new, and still gives the value of the whole window."""

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score, roc_auc_score

import olympus_obs as oo
from olympus_obs.accumulators import scalars
from olympus_obs.accumulators.samples import Samples
from olympus_obs.accumulators.series import Series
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
    rows = counting_rows(monkeypatch)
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


def counting_rows(monkeypatch):
    rows, result = [], Samples.result
    monkeypatch.setattr(
        Samples, "result", lambda own, start=0: rows.append(len(own) - start) or result(own, start)
    )
    return rows


@pytest.mark.parametrize("window", [1, 7, 30])
def test_a_full_window_is_exact_whenever_it_is_read(window):
    random = np.random.default_rng(window)
    scores, targets = random.integers(0, 30, (150, 4)).astype(float), np.array([0, 1, 0, 1])
    scores[40, 1] = np.nan
    medians = oo.Scalar("predictions", "median", window), oo.Scalars("median", window=window)
    obs = oo.ObserverList(oo.AUROC(window=window), oo.AveragePrecision(window=window), *medians)
    for step, row in enumerate(scores, 1):
        feed(obs, pair(row, targets) | {"first": row[0]})
        if random.random() < 0.1:
            obs.load_state_dict(obs.state_dict())
        if random.random() < 0.5:
            recent = scores[:step][-window:]
            high, low = recent[:, 1::2].reshape(-1, 1), recent[:, ::2].ravel()
            above = (high <= high.T).sum(1), (low >= high).sum(1)
            areas = np.mean((np.sign(high - low) + 1) / 2), np.mean(above[0] / sum(above, 1e-30))
            areas = [np.nan] * 2 if np.isnan(recent).any() else areas
            expected = [*areas, np.median(recent), np.median(recent[:, 0])]
            assert list(obs.value().values()) == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    "make", [oo.AUROC, lambda window: oo.Scalars("median", window=window)], ids=["AUROC", "median"]
)
def test_a_full_window_is_not_read_again_and_again(make, monkeypatch):
    rows, obs = counting_rows(monkeypatch), oo.ObserverList(make(window=100))
    for step in range(400):
        feed(obs, pair([float(step)], [step % 2]) | {"x": step}).value()
    assert sum(rows) < 7 * 400
    assert max(rows) <= 100


def test_step_rows_of_a_long_average_precision_thin_out_and_stay_exact(tmp_path):
    random = np.random.default_rng(0)
    scores, targets = random.random((299, 1000)), random.random((299, 1000)) < 0.01
    obs = oo.ObserverList(oo.AveragePrecision(window="global"), oo.Logger(tmp_path, 1))
    for step in obs.steps(299):
        obs.record(**pair(scores[step - 1], targets[step - 1]))
    rows = {row["global_step"]: row.get("average_precision") for row in oo.read_log(tmp_path)}
    steps = [step for step, value in rows.items() if value is not None]
    assert steps[:101] == [*range(1, 101), 102]
    assert np.diff(steps[-5:-1]).tolist() == [5, 5, 5]
    assert rows[299] == pytest.approx(average_precision_score(targets.ravel(), scores.ravel()))


def test_ranks_send_only_what_came_and_left_of_a_moving_window():
    clock, random = oo.ObserverList().clock, np.random.default_rng(0)
    ranks, seen, sent = [Series(scalars.Median, 40) for _ in range(2)], [[], []], 0
    for turn in range(200):
        for series, own in zip(ranks, seen, strict=True):
            for number in random.integers(0, 50, 90 if turn == 100 else random.integers(3)):
                series.next(clock).add(number)
                own.append(number)
        shares = [series.share() for series in ranks]
        sent += sum(len(chunk) for share in shares for chunk in share.window["values"]["host"])
        for rank, series in enumerate(ranks):
            series.receive(shares, rank)
            if turn % 70 == 69:
                series.load_state_dict(series.state_dict())
            assert series.current().result() == np.median(seen[0][-40:] + seen[1][-40:])
    assert sent < 3 * len(seen[0] + seen[1])


def test_a_moving_auroc_of_many_scores():
    random = np.random.default_rng(0)
    targets = random.integers(0, 2, (30, 1500))
    scores, obs = np.round(random.normal(targets), 2), oo.ObserverList(oo.AUROC(window=12))
    values = [feed(obs, pair(*batch)).value() for batch in zip(scores, targets, strict=True)]
    for end in (13, 24, 30):
        recent = targets[end - 12 : end].ravel(), scores[end - 12 : end].ravel()
        assert values[end - 1] == {"auroc": pytest.approx(roc_auc_score(*recent), rel=1e-12)}


def test_removing_a_summary_gives_back_what_had_been_removed_from_it():
    whole, part, gone = (scalars.Median() for _ in range(3))
    whole.add([1, 2, 3]), part.add([50, 60, 70]), gone.add([70])
    part.remove(gone)
    whole.merge(part)
    assert whole.result() == 3
    whole.remove(part)
    assert whole.result() == 2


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
