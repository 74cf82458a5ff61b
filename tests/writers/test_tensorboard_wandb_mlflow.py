"""What holds for all three trackers, and for the upload."""

import json
import os
import subprocess
import sys

import pytest

import olympus_obs as oo

# In a process of its own, so that each library is first imported after the seeds are set.
TRAINING = """
import hashlib, json, pathlib, pickle, random, sys
import numpy as np, torch
import olympus_obs as oo

def train(name, options):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
    obs = oo.ObserverList(oo.Loss(), oo.Logger(name, 1, **options()), parameters={"lr": 0.1})
    for _ in obs.epochs(2):
        for _ in obs.batches(range(5)):
            loss = (model(torch.randn(8, 4) * random.random()) - np.random.rand()).square().mean()
            loss.backward()
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.1 * weight.grad
            obs.record(loss=loss)
        obs.publish(a=oo.Image(torch.eye(2)), b=oo.Text("b"), c=oo.Histogram([1, 2]))
    generators = random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()
    return {
        "weights": [weight.detach().numpy().tobytes().hex() for weight in model.parameters()],
        "generators": hashlib.sha256(pickle.dumps(generators)).hexdigest(),
    }

cases = {
    "plain": lambda: {},
    "tensorboard": lambda: {"writers": [oo.TensorBoardWriter()]},
    "wandb": lambda: {"writers": [oo.WandbWriter()]},
    "mlflow": lambda: {"writers": [oo.MLflowWriter(tracking_uri="mlruns")]},
    "remote": lambda: {"out_dir": "memory://runs"},
}
results = {name: train(f"runs/{name}", options) for name, options in cases.items()}
assert "mlflow" not in sys.modules
pathlib.Path("results.json").write_text(json.dumps(results))
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    environment = os.environ | {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_ALLOW_FILE_STORE": "true",
        **{f"WANDB_{name}": str(folder) for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR")},
    }
    done = subprocess.run(
        [sys.executable, "-c", TRAINING], cwd=folder, env=environment, capture_output=True
    )
    assert done.returncode == 0 and b"ObserverWarning" not in done.stderr, done.stderr.decode()
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("extra", ["tensorboard", "wandb", "mlflow", "remote"])
def test_weights_and_generators_are_the_same_with_and_without(trained, extra):
    assert trained[extra] == trained["plain"]


@pytest.mark.parametrize(
    ("extra", "package", "build"),
    [
        ("tensorboard", "tensorboard", oo.TensorBoardWriter),
        ("wandb", "wandb", oo.WandbWriter),
        ("mlflow", "mlflow", oo.MLflowWriter),
        ("remote", "fsspec", lambda: oo.Logger("a", out_dir="memory://runs")),
    ],
)
def test_a_missing_extra_is_named_at_construction(extra, package, build, monkeypatch):
    for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=rf"olympus_obs\[{extra}\]"):
        build()
