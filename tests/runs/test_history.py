import math
import random

import pytest

from olympus_obs.runs.columns import by_kind
from olympus_obs.runs.history import History
from tests.views.sample_runs import MODES, row, training


def history_of(rows, batch=1000, table_rows=None):
    history = History(MODES, table_rows)
    for start in range(0, len(rows), batch):
        history.add(rows[start : start + batch], by_kind(rows[start : start + batch]))
    return history


@pytest.mark.parametrize("batch", [1, 5, 1000])
def test_it_agrees_with_a_plain_loop_however_the_rows_arrive(batch):
    noise = random.Random(0)
    rows = list(training([noise.random() for _ in range(20)]))
    history = history_of(rows, batch)
    others = [each for each in rows if each["kind"] != "step"]
    for key, mode in MODES.items():
        pick = min if mode == "min" else max
        best = pick((each for each in others if key in each), key=lambda each: each[key])
        last = [each for each in rows if key in each][-1]
        assert history.best[key] == (best[key], best["global_step"], best["epoch"])
        assert history.last[key] == (last[key], last["global_step"], last["epoch"])
    joined = [epoch | result for epoch, result in zip(others[::2], others[1::2], strict=True)]
    for each in joined:
        del each["kind"], each["validation_confusion_matrix"]
    assert history.table == joined


@pytest.mark.parametrize("batch", [1, 1000])
def test_the_best_is_finite_and_the_first_of_equals_while_the_last_may_be_nan(batch):
    losses = [math.nan, 0.7, -math.inf, 0.5, 0.5, math.nan]
    history = history_of([row("step", n, loss=loss) for n, loss in enumerate(losses, 1)], batch)
    assert history.best["loss"] == (0.5, 4, 0)
    assert math.isnan(history.last["loss"].value)


def test_a_lucky_step_is_not_the_best_once_an_epoch_has_ended():
    step = row("step", 1, 1, loss=0.01)
    assert history_of([step, row("epoch", 2, 1, loss=0.5)]).best["loss"].value == 0.5
    assert history_of([step, row("epoch", 2, 1, loss=math.nan)]).best == {}


@pytest.mark.parametrize("batch", [1, 4, 1000])
def test_a_bounded_table_is_the_end_of_the_whole_one(batch):
    rows = list(training([0.5] * 9, steps=1))
    bounded = history_of(rows, batch, table_rows=2)
    assert (bounded.table, bounded.table_length) == (history_of(rows).table[-2:], 9)


def test_without_epochs_each_result_has_a_row():
    history = history_of([row("result", 10, a=1), row("result", 10, b=2), row("result", 20, a=3)])
    assert history.table == [
        {"global_step": 10, "epoch": 0, "a": 1, "b": 2},
        {"global_step": 20, "epoch": 0, "a": 3},
    ]
