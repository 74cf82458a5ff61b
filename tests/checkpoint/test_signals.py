"""Signals that reach a loader's workers too, or a loop that has gone quiet."""

import signal

import pytest

import olympus_obs as oo


class DyingLoader:
    """As a loader whose workers get the signal along with the job."""

    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        yield from range(self.batches)
        signal.raise_signal(signal.SIGTERM)
        raise RuntimeError("DataLoader worker exited unexpectedly")


@pytest.mark.parametrize(("batches", "saved"), [(0, []), (2, ["step1"]), (3, [])])
def test_dead_workers_end_in_the_signals_status_and_save_only_a_whole_update(
    tmp_path, batches, saved
):
    obs = oo.ObserverList(oo.Checkpointer(tmp_path, {}))
    with pytest.raises(SystemExit, match="143"):
        for _ in obs.epochs(1):
            for batch in obs.batches(DyingLoader(batches)):
                obs.record(loss=1, update=batch == 1)
    assert [path.stem.split("-")[-1] for path in tmp_path.glob("checkpoints/*")] == saved


def test_a_loop_that_has_gone_quiet_does_not_leave_the_process_deaf(tmp_path, timer):
    heard = []
    before = signal.signal(signal.SIGTERM, lambda *_: heard.append(timer()))
    try:
        obs = oo.ObserverList(oo.Checkpointer(tmp_path, {}), timer=timer)
        obs.end_batch(1)
        for _ in range(3):
            timer.advance(6)
            signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert heard == [timer()]


@pytest.mark.parametrize("first_to_end", [0, 1])
def test_the_handler_is_put_back_whichever_run_ends_first(tmp_path, first_to_end):
    before = signal.getsignal(signal.SIGTERM)
    lists = [oo.ObserverList(oo.Checkpointer(tmp_path / name, {})) for name in "ab"]
    for obs in lists:
        obs.start_or_resume()
    lists.pop(first_to_end).end_train()
    assert signal.getsignal(signal.SIGTERM) != before
    lists.pop().end_train()
    assert signal.getsignal(signal.SIGTERM) == before
