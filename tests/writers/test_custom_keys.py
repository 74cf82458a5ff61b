"""Summaries of values that are published or validated."""

import random
import statistics
from contextlib import suppress

import pytest

import olympus_obs as oo
from tests.ranks import on_ranks

METHODS = {"mean": statistics.mean, "sum": sum, "min": min, "median": statistics.median}
draws = random.Random(0)
#: What each step publishes. Steps 11 to 15 publish nothing.
RETURNS = {
    step: [draws.randrange(100) for _ in range(draws.randrange(4) * (not 10 < step <= 15))]
    for step in range(1, 21)
}


def summaries(window=5):
    keys = [{"method_name": m, "log_name": m, "window_size": window} for m in METHODS]
    return {"returns": keys}


def logged(folder, kind="step"):
    return [[row.get(m) for m in METHODS] for row in oo.read_log(folder) if row["kind"] == kind]


def expected(first, last):
    values = [value for step in range(first, last + 1) for value in RETURNS[step]]
    return pytest.approx([method(values) for method in METHODS.values()])


def by_interval():
    standing = [value for step in range(1, 11) for value in RETURNS[step]][-1]
    return [expected(1, 5), expected(6, 10), [standing, 0, standing, standing], expected(16, 20)]


def play(rank, folder, window=5, until=20, distributed=None):
    logger = oo.Logger(folder, 5, custom_keys=summaries(window))
    saver = oo.Checkpointer(folder, {}).every(global_step=7)
    with suppress(InterruptedError), oo.ObserverList(logger, saver, distributed=distributed) as obs:
        for step in obs.steps(20):
            if step > until:
                raise InterruptedError
            obs.record(batch_size=step)
            for value in RETURNS[step] if rank == 0 else ():
                obs.publish(returns=value)


def test_every_published_value_counts_once_also_over_a_resume(tmp_path):
    for until in (9, 20):
        play(0, tmp_path / "interval", until=until)
        play(0, tmp_path / "global", "global", until)
    assert logged(tmp_path / "interval") == by_interval()
    assert logged(tmp_path / "global") == [expected(1, last) for last in (5, 10, 15, 20)]


def test_on_two_ranks_too(tmp_path):
    on_ranks(2, play, tmp_path, 5, 20, True)
    assert logged(tmp_path) == by_interval()


def test_a_value_of_every_batch_is_weighed_by_it(tmp_path):
    obs = oo.ObserverList(oo.Logger(tmp_path, 2, custom_keys=summaries()))
    for step in obs.steps(2):
        obs.record(batch_size=(3, 1)[step - 1])
        obs.publish(returns=4 * step)
    assert logged(tmp_path) == [[5, 12, 4, 6]]


@pytest.mark.parametrize(("window", "sums"), [("epoch", [3, 1, 2]), ("global", [3, 4, 6])])
def test_an_epochs_row_counts_its_validation(tmp_path, window, sums):
    losses = iter([3, 1, 2])
    validation = oo.Validation([0], step=lambda batch: {"loss": next(losses)})
    keys = {"validation_loss": summaries(window)["returns"]}
    obs = oo.ObserverList(validation, oo.Logger(tmp_path, custom_keys=keys))
    for _ in obs.epochs(3):
        list(obs.batches(range(4)))
    assert [row[1] for row in logged(tmp_path, "epoch")] == sums
