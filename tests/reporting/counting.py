"""The loop that the trackers' tests share."""

import warnings


def train(obs, offset=0.0, crash_at=None, epochs=2):
    """Four batches an epoch. A batch's loss is its global step, plus `offset`."""
    with obs, warnings.catch_warnings():
        if offset:  # It is there to tell steps that run again from their first time.
            warnings.filterwarnings("ignore", "The resume is not exact")
        for _ in obs.epochs(epochs):
            for _ in obs.batches(range(4)):
                step = obs.clock.global_step + 1
                if step == crash_at:
                    raise InterruptedError
                obs.record(loss=step + offset)
