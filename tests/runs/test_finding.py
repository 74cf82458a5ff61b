import pytest

from olympus_obs.runs.finding import find_runs, load_runs
from tests.views.sample_runs import write_run


def test_a_folder_stands_for_its_trials_in_counting_order(tmp_path):
    for name in ("trial-10", "trial-2", "previous", "trial-2/previous/1"):
        write_run(tmp_path / name, [])
    assert [path.name for path in find_runs(tmp_path)] == ["trial-2", "trial-10"]


def test_a_file_of_a_run_stands_for_the_run(tmp_path):
    write_run(tmp_path, [])
    assert find_runs(tmp_path / "metrics.jsonl") == find_runs(tmp_path / "run.json") == [tmp_path]


def test_each_run_comes_once_under_a_label_of_its_own(tmp_path):
    paths = [write_run(tmp_path / name, [], name="same") for name in ("x/a", "y/a", "y/b")]
    named = write_run(tmp_path / "c", [], name="other")
    labels = [run.label for run in load_runs([*paths, tmp_path / "y", named])]
    assert labels == [str(paths[0]), str(paths[1]), "b", "c"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("run1 run10 run2", "run1 run2 run10"),
        ("a10 a2 b10 b2", "a2 a10 b2 b10"),
        ("lr0.001 lr0.05 lr0.1 lr1e-05", "lr1e-05 lr0.001 lr0.05 lr0.1"),
        ("run3 run10 run2 base", "run3 run10 run2 base"),
    ],
)
def test_a_shells_order_becomes_natural_and_any_other_stays(tmp_path, given, expected):
    paths = [write_run(tmp_path / name, []) for name in given.split()]
    assert [run.label for run in load_runs(paths)] == expected.split()


def test_runs_are_found_at_any_depth_and_named_by_their_folders(tmp_path):
    for name in ("base", "base/tuned", "source/seed1", "wide/x/seed2", "base/source/x", ".git/x"):
        write_run(tmp_path / name, [], name="stored")
    (tmp_path / "wide/circle").symlink_to(tmp_path)

    def labels(*names, **options):
        return [run.label for run in load_runs([tmp_path / name for name in names], **options)]

    assert labels(".") == ["base", "base/tuned", "source/seed1", "wide/x/seed2"]
    assert labels("base") == ["base"]
    assert labels("base", inner=True) == ["base", "base/tuned"]
    assert labels("source", "base") == ["source/seed1", "base"]
