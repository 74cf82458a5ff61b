import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

from olympus_obs.probes.private import has_compiled
from olympus_obs.probes.stream import LOCAL
from tests.support import Timer

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def no_probe_outlives_its_test():
    """A list that a test leaves in mid-run stays subscribed until it is collected."""
    yield
    for subscription in LOCAL.stream.subscribers:
        subscription.close()


@pytest.fixture(autouse=True)
def no_compilation_outlives_its_test():
    """In a program that has compiled something, the probes keep out of modules' calls."""
    yield
    if has_compiled():
        torch._dynamo.reset()
        torch._dynamo.eval_frame.TorchPatcher.patch.cache_clear()


@pytest.fixture
def timer():
    return Timer()


@pytest.fixture
def device_waits(monkeypatch):
    """For `tests.devices.Remote`: a list that grows at each wait for the device."""
    waits = []
    monkeypatch.setattr(torch.accelerator, "synchronize", waits.append)
    return waits


@pytest.fixture(scope="module")
def small_heap():
    """The probes look through the heap once a run, and that of a test session is large."""
    torch.optim.SGD([torch.zeros(1)])  # The first optimizer imports much of torch.
    gc.freeze()
    yield
    gc.unfreeze()
