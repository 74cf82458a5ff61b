"""What each released format version stored still opens, whole."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import olympus_obs as oo
from olympus_obs.cli.main import main
from olympus_obs.observers import saving
from olympus_obs.runs import checkpoints, info, trials
from tests.formats import program
from tests.ranks import on_ranks
from tests.support import untimed, untimed_log

VERSIONS = sorted(Path(__file__).parent.glob("v[0-9]*"))


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


since_2 = pytest.mark.parametrize("stored", VERSIONS[1:], indirect=True, ids=lambda path: path.name)


def close(value):
    """Another processor may round the last bits of a float32 in another way."""
    if isinstance(value, dict):
        return {key: close(item) for key, item in value.items()}
    if isinstance(value, list):
        return [close(item) for item in value]
    return pytest.approx(value, rel=1e-4) if isinstance(value, float) else value


def test_the_newest_format_has_a_folder():
    newest = max(saving.VERSION, checkpoints.VERSION, info.FORMAT_VERSION, trials.VERSION)
    assert {path.name for path in VERSIONS} == {f"v{n}" for n in range(1, newest + 1)}


def test_a_killed_trial_goes_on_to_what_an_unbroken_one_gives(stored, tmp_path, capsys):
    obs, weights, table = program.search(stored / "search")
    assert "Resuming after epoch 2, batch 2, step 6" in capsys.readouterr().err
    whole, whole_weights, _ = program.search(tmp_path / "whole")
    assert [weights, untimed(obs.value())] == close([whole_weights, untimed(whole.value())])
    logs = [untimed_log(folder / "trial-a") for folder in (stored / "search", tmp_path / "whole")]
    for row in logs[0] + logs[1]:  # Rows of version 1 lack it.
        row.pop("samples_seen", None)
    assert logs[0] == close(logs[1])
    assert (table.best["status"], obs["TrialReporter"].state.reports) == ("complete", 3)


def test_the_run_folder_and_the_table_are_read(stored, capsys):
    run = stored / "search/trial-a"
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert oo.read_log(run) == rows
    (score,) = [row["validation_loss"] for row in rows if row["kind"] == "result"]
    (trial,) = oo.TrialTable("validation_loss", directory=run.parent).rows
    assert (trial["uid"], trial["parameters"], trial["best"]) == ("a", {"lr": 0.1}, score)
    assert not main(["show", str(run)])
    assert f"{score:#.4g}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "path",
    [path for version in VERSIONS for path in sorted(version.glob("*.pt"))],
    ids=lambda path: f"{path.parent.name}-{path.stem}",
)
def test_a_state_dict_goes_on(path):
    lists, name = program.metrics(), path.stem
    lists[name].load_state_dict(torch.load(path, weights_only=True))
    resumed, whole = program.feed(lists, [4]), program.feed(program.metrics(), (1, 2, 3, 4))
    assert untimed(resumed[name].value()) == close(untimed(whole[name].value()))


def test_a_checkpoint_of_two_ranks_goes_on(stored):
    assert on_ranks(2, program.count_on_ranks, stored / "ranks", 3) == [{"x": 33}] * 2


@since_2
def test_a_fine_tuning_goes_on_with_its_media_and_its_resumes(stored, tmp_path):
    run, whole = stored / "tuned", tmp_path / "tuned"
    assert program.tune(run) == close(program.tune(whole))
    assert untimed_log(run) == close(untimed_log(whole))
    media = [sorted(path.name for path in (each / "media").iterdir()) for each in (run, whole)]
    assert media[0] == media[1] != []
    resumes = json.loads((run / "run.json").read_text())["resumes"]
    assert [(resume["global_step"], resume["changed"]) for resume in resumes] == [(3, {}), (6, {})]
    assert any(run.glob("checkpoints/*step3.pt"))


@since_2
def test_a_sharded_checkpoint_goes_on(stored, tmp_path):
    resumed, whole = (
        on_ranks(2, program.tune_on_ranks, folder / "sharded") for folder in (stored, tmp_path)
    )
    assert resumed == close(whole)
    (resume,) = json.loads((stored / "sharded/run.json").read_text())["resumes"]
    assert resume["global_step"] == 6
