"""FSDP2 models, under a real `torchrun` on gloo."""

import json
import os
import pickle
import shutil
import warnings
import zlib

import pytest
import torch
from torch.distributed.checkpoint import BytesStorageMetadata

import olympus_obs as oo
from tests.checkpoint.sharded_jobs import CHECKS, Job
from tests.ranks import on_ranks
from tests.support import ROOT, python


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"
    script = "-m", "tests.checkpoint.sharded_jobs", folder
    done = python(*torchrun, "--nproc-per-node", 2, *script, cwd=ROOT, timeout=400, check=False)
    return folder, done.stderr


@pytest.mark.parametrize("name", [check.__name__ for check in CHECKS])
def test_on_two_ranks(launched, name):
    folder, errors = launched
    for rank in (0, 1):
        failure = json.loads((folder / f"rank{rank}.json").read_text()).get(name, errors)
        assert failure is None, failure


@pytest.fixture
def saved(launched, tmp_path):
    return shutil.copytree(launched[0] / "left_for_other_numbers_of_ranks", tmp_path / "run")


def _resumed(rank, directory, sharded=True):
    job = Job(directory, sharded)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This run was saved by 2 ranks")
        job.train(3)
    state = list(job.state())
    return state, job.train(4).obs.clock.global_step


@pytest.mark.parametrize("size", [1, 3])
def test_another_number_of_ranks_goes_on(saved, size):
    expected = json.loads((saved / "state.json").read_text()), 4
    assert on_ranks(size, _resumed, saved) == [expected] * size


def test_a_plain_model_goes_on_without_a_process_group(saved):
    assert _resumed(0, saved, sharded=False) == (json.loads((saved / "state.json").read_text()), 4)


def test_another_number_of_ranks_is_on_record(saved):
    with pytest.warns(oo.ObserverWarning, match="saved by 2 ranks") as caught:
        job = Job(saved, sharded=False, on_change="raise").train(3)
    assert (job.obs.run.annotations["changed"], len(caught)) == ({"ranks": [2, 1]}, 1)


@pytest.mark.parametrize("where", ["metadata", "item"])
def test_loading_shards_runs_no_code(saved, where):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(saved / "ran"),)

    path = oo.Checkpointer(saved, {}).latest_path
    file = path.with_suffix(".shards") / ".metadata"
    metadata = pickle.loads(file.read_bytes())
    item = Trap() if where == "metadata" else BytesStorageMetadata()
    metadata.state_dict_metadata["model/last.bias"] = item
    file.write_bytes(pickle.dumps(metadata))
    contents = torch.load(path)
    contents["shards"][".metadata"] = zlib.crc32(file.read_bytes())
    torch.save(contents, path)
    with pytest.raises(ValueError, match="could run code"):
        _resumed(0, saved, sharded=False)
    assert not (saved / "ran").exists()
