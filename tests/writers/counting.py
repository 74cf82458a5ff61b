"""The loop that the trackers' tests share."""

import math
import warnings

import numpy as np

import olympus_obs as oo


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


PIXELS = np.arange(2 * 5 * 3, dtype=np.uint8).reshape(2, 5, 3)
SAMPLE = "# <b>é</b> *x*\n\n  second"


def publish_media(obs, bins=2):
    spread = oo.Histogram([0, 1, 3, 4, 4, math.nan], bins=bins)
    obs.publish(picture=oo.Image(PIXELS), sample=oo.Text(SAMPLE), spread=spread)
    obs.publish(**{"../é@1": oo.Image(PIXELS)})


def pixels_of(file):
    import PIL.Image

    with PIL.Image.open(file) as image:
        return np.asarray(image).tolist()
