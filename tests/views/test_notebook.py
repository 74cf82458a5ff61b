import pytest

import olympus_obs as oo
from tests.views.sample_runs import training, write_pair, write_run


def test_pandas_takes_the_runs_as_they_are(tmp_path):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(oo.read_runs(write_pair(tmp_path))).set_index("name")
    columns = ["status", "optimizer.lr", "global_step", "validation_loss", "best_validation_loss"]
    assert frame.loc["a", columns].tolist() == ["complete", 0.1, 150, 0.8, 0.4]
    assert frame.best_validation_loss.idxmin() == "a"


def test_names_that_clash_lose_nothing_and_mean_the_same_in_every_run(tmp_path):
    write_run(tmp_path / "a", training([1.0], lr=0.01), parameters={"lr": 0.1, "name": "mine"})
    write_run(tmp_path / "b", training([1.0], lr=0.02))
    a, b = oo.read_runs([tmp_path / "a"], str(tmp_path / "b"))
    assert (a["name"], a["parameter_name"], a["lr"], a["last_lr"]) == ("a", "mine", 0.1, 0.01)
    assert (b.get("lr"), b["last_lr"]) == (None, 0.02)


def test_it_needs_folders():
    with pytest.raises(ValueError, match="read_runs got no folder"):
        oo.read_runs()
    with pytest.raises(TypeError, match="read_runs takes the paths of folders, not 3"):
        oo.read_runs(3)
