import itertools
import os
import sys
from pathlib import Path

import pytest

from olympus_obs.runs.sweeps import Dimension
from olympus_obs.sweep.plan import job_environments
from olympus_obs.sweep.space import Space, grid_point


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("1, 2.5,1e-3,-4", Dimension([1, 2.5, 0.001, -4])),
        ("adam,True,false,None,007,nan", Dimension(["adam", True, False, "None", "007", "nan"])),
        ("[64,64],[8],(0.9, 0.99)", Dimension(["[64,64]", "[8]", "(0.9, 0.99)"])),
        ("../a,../b,..", Dimension(["../a", "../b", ".."])),
        ("a=b", Dimension(["a=b"])),
        ("-2..8", Dimension(None, -2, 8)),
        ("0..0.5", Dimension(None, 0.0, 0.5)),
        ("1e-4..1:log", Dimension(None, 0.0001, 1.0, True)),
        ("8..512:log", Dimension(None, 8, 512, True)),
    ],
)
def test_a_spec_is_read_with_its_types(spec, expected):
    assert repr(Space([f"x={spec}"]).dimensions["x"]) == repr(expected)


def test_the_script_gets_names_and_listed_values_as_they_were_written():
    space = Space(["batch-size=1e2,2.50", "lr=0..1.0"])
    values = {"batch_size": 2.5, "lr": 0.1 + 0.2}
    assert space.settings(values) == ["batch-size=2.50", "lr=0.30000000000000004"]


def test_a_grid_has_every_combination_once():
    dimensions = Space(["a=1,2", "b=x,y,z", "c=5,6"]).dimensions
    points = [tuple(grid_point(dimensions, index).values()) for index in range(12)]
    assert points == list(itertools.product([1, 2], "xyz", [5, 6]))


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("", "--vary"),
        ("--vary lr", "NAME=a,b,c"),
        ("--vary =1", "NAME=a,b,c"),
        ("--vary lr=", "list is empty"),
        ("--vary lr=,", "list is empty"),
        ("--vary lr=1,,2", "empty value"),
        ("--vary lr=0.1,0.10", "twice"),
        ("--vary lr=1 --vary lr=2", "varied twice"),
        ("--vary lr=[1,2", "brackets"),
        ("--vary lr=1..0.1", "reversed"),
        ("--vary lr=0..1:log", "above 0"),
        ("--vary lr=-1..1:log", "above 0"),
        ("--vary lr=1,2:log", "goes with a range"),
        ("--vary lr=1..2:lin", "only :log"),
        ("--vary lr=-1e308..1e308", "wider"),
        *[
            (f"--vary lr={s}", "two numbers")
            for s in ["1..", "..1", "a..b", "1...3", "1..2..3", "1..2,3", "0..inf"]
        ],
        ("--vary lr=1..2", "--minimize"),
        ("--vary lr=1,2 --trials 2", "--minimize"),
        ("--vary lr=1,2 --prune", "--minimize"),
        ("--vary lr=1,2 --minimize a --maximize b", "not allowed"),
        ("--vary lr=1,2 --minimize ''", "name of a value"),
        ("--vary lr=1,2 --jobs 0", "1 or more"),
        ("--vary lr=1..2 --minimize a --trials 0", "1 or more"),
        ("--vary lr=1..2 --minimize a --trials 10001", "10,000"),
        (" ".join(f"--vary x{n}=1,2,3" for n in range(60)), "10,000"),
        ("--vary lr=1,2 --jobs 3 --devices 0,1", "3 devices"),
        ("--vary lr=1,2 --devices 0,0", "once"),
        ("--vary lr=1,2 --devices 0,", "once"),
        ("--vary lr=1,2 --dir train.py", "train.py"),
        ("--vary lr=1,2 --dir s3://bucket/a", "local folder"),
        ("--vary batch-size=1,2 --set batch_size=3", "both"),
        ("--vary lr=1,2 --scalar a=(", "--scalar a"),
        ("--vary lr=1,2 --config missing.yaml", "missing.yaml"),
        ("--vary lr=1,2 missing.py", "missing.py"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_option_gets_one_line_before_anything_is_made(bench, options, said):
    bench.script("")
    assert said in bench.refusal(options)
    assert os.listdir() == ["train.py"]


def test_a_grid_needs_no_optuna_and_a_search_names_it(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    bench.script("log(loss=x)")
    assert "olympus_obs[optuna]" in bench.refusal("--vary x=1..2 --minimize loss")
    assert not Path("s").exists()
    assert "Best: trial-2" in bench.sweep("--vary x=2,1,3,4 --minimize loss").out


def test_jobs_share_the_cores_and_the_visible_devices(monkeypatch):
    def found(name, *arguments):
        return [each.get(name) for each in job_environments(*arguments)]

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert found("OMP_NUM_THREADS", 3, None) == ["2"] * 3
    assert found("OMP_NUM_THREADS", None, None) == [None]
    assert found("CUDA_VISIBLE_DEVICES", None, "3,1") == ["3", "1"]
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert found("OMP_NUM_THREADS", 2, None) == ["3"] * 2
    assert (
        found("CUDA_VISIBLE_DEVICES", 2, "0,1")
        == found("CUDA_VISIBLE_DEVICES", 2, "4,6")
        == ["4", "6"]
    )
    with pytest.raises(ValueError, match="has only 4,6"):
        job_environments(None, "0,2")
