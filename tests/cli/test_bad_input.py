import codecs
import sys

import pytest

from tests.views.sample_runs import append, describe, row, write_run


@pytest.fixture(params=["show", "compare", "plot", "watch", "report"])
def command(request, tmp_path):
    if request.param == "report":
        pytest.importorskip("matplotlib")
        return ["report", "--output", tmp_path / "page.html"]
    return [request.param]


def test_a_folder_that_is_no_run_is_told_what_it_holds(refusal, command, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "train.py").touch()
    line = refusal(*command, tmp_path)
    assert "is no run" in line
    assert line.endswith("It holds: data/, train.py.")


def test_a_missing_folder_is_told_its_neighbours(refusal, command, runs):
    assert refusal(*command, runs / "c").endswith(f"does not exist. {runs}/ holds: a/, b/.")


def test_an_unknown_key_is_told_the_closest_first(refusal, command, runs):
    line = refusal(*command, runs / "a", "--keys", "loss", "validaton_loss")
    assert "named 'validaton_loss'. Available: validation_loss, " in line
    assert "step_time" in line


def test_an_unknown_sort_key_is_told_the_parameters_too(refusal, runs):
    assert "optimizer.lr" in refusal("compare", runs, "--sort", "rate")


def test_a_damaged_line_is_named_by_number(refusal, command, runs):
    log = runs / "a/metrics.jsonl"
    lines = log.read_text().splitlines(keepends=True)
    lines[6] = lines[6][:30] + "\n"
    log.write_text("".join(lines))
    assert f"{log}, line 7 is damaged" in refusal(*command, runs / "a")


def test_a_line_over_16_mb_is_refused(refusal, runs):
    append(runs / "a", [row("step", 160, note="x" * 16 * 2**20)])
    assert "line 22: longer than the limit of 16 MB" in refusal("show", runs / "a")


def test_a_number_too_large_to_plot_is_refused(refusal, tmp_path):
    write_run(tmp_path, [row("step", 1, loss=10**400)])
    assert "too large for 64 bits" in refusal("plot", tmp_path)


def test_crlf_marks_blank_lines_and_half_a_last_line_change_nothing(cli, runs):
    before = cli("show", runs / "a")
    for name, ending in (("metrics.jsonl", b'{"kind":"step","glob'), ("run.json", b"")):
        path = runs / "a" / name
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n\r\n") + ending)
    assert cli("show", runs / "a") == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 99}, "Upgrade olympus_obs"),
        ({"parameters": [1]}, "parameters is [1], not an object"),
        ({"seconds": "long"}, "seconds is 'long', not a number"),
    ],
)
def test_a_wrong_description_is_named(refusal, runs, changes, message):
    describe(runs / "a", **changes)
    line = refusal("show", runs / "a")
    assert "run.json" in line
    assert message in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("show", "required: RUN. See olympus-obs show --help."),
        ("show a --format xlsx", "latex"),
        ("show a --rows -1", "0 or more"),
        ("watch a --interval nan", "not a number of seconds"),
        ("plot a --output curves.gif", ".png, .svg"),
        ("report a --output a/metrics.jsonl", ".html"),
        ("show notes.txt", "notes.txt is a file"),
        ("plot empty", "no number has been logged in empty"),
    ],
)
def test_wrong_arguments(refusal, runs, monkeypatch, arguments, message):
    monkeypatch.chdir(runs)
    (runs / "notes.txt").touch()
    write_run(runs / "empty", [])
    assert message in refusal(*arguments.split())


def test_a_missing_extra_is_named(refusal, runs, monkeypatch):
    monkeypatch.setitem(sys.modules, "plotext", None)
    assert "olympus_obs[plot]" in refusal("plot", runs)
