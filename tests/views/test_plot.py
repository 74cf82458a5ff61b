import json
import math
from xml.etree import ElementTree

import pytest

from olympus_obs.views.notebook import plot_runs
from tests.views.readers import without_colors
from tests.views.sample_runs import append, row, write_run

pytest.importorskip("plotext")
image = pytest.importorskip("matplotlib.image")


def dots(line):
    return [column for column, mark in enumerate(line) if "\u2800" < mark <= "\u28ff"]


@pytest.mark.parametrize("width", [80, 200])
def test_curves_fit_the_terminal(cli, runs, terminal, width):
    terminal(width, 50)
    out = cli("plot", runs).out
    lines = without_colors(out).splitlines()
    assert "\x1b[38;5;" in out
    assert width - 4 <= max(map(len, lines)) <= width
    assert len(lines) < 50
    assert {"loss", "validation_accuracy", "a", "b"} <= set(" ".join(lines).split())


def test_in_a_file_symbols_take_the_place_of_colours(cli, runs):
    out = cli("plot", runs, "--keys", "loss").out
    assert "\x1b" not in out
    assert out.splitlines()[-1].split() == ["⠒⠒", "a", "**", "b"]


def test_one_spike_in_a_long_log_is_drawn_where_it_was(cli, tmp_path):
    losses = {15_001: 77.0, 5_001: math.nan}
    write_run(tmp_path, (row("step", n, loss=losses.get(n, 1.0)) for n in range(20_001)))
    lines = cli("plot", tmp_path).out.splitlines()
    top, bottom = (next(line for line in lines if label in line) for label in ("77.00", "1.000"))
    left, *_, right = dots(bottom)
    assert (dots(top)[0] - left) / (right - left) == pytest.approx(0.75, abs=0.02)
    assert (top.index("!") - left) / (right - left) == pytest.approx(0.25, abs=0.02)
    (axes,) = plot_runs(tmp_path).axes
    assert [15_001, 77] in axes.lines[0].get_xydata().tolist()
    assert list(axes.lines[1].get_xdata()) == [5_001]


@pytest.mark.parametrize(
    ("losses", "label"),
    [([2.0], "2.000"), ([math.nan] * 3, "NaN"), ([1e-12, 3e-12], "3.000e-12"), ([1, 1e308], "!")],
)
def test_odd_curves_are_drawn(cli, tmp_path, losses, label):
    write_run(tmp_path, [row("step", n, loss=loss) for n, loss in enumerate(losses)])
    assert label in cli("plot", tmp_path).out


def test_panels_beyond_nine_are_named(cli, tmp_path):
    write_run(tmp_path, [row("step", 1, **{f"k{n}": n for n in range(11)})])
    assert "Not plotted: k9, k10." in cli("plot", tmp_path).err


def test_png(cli, runs, tmp_path):
    path = tmp_path / "new/curves.PNG"
    outcome = cli("plot", runs, "--keys", "loss", "--output", path)
    pixels = (image.imread(path)[..., :3] * 255).round()
    assert (outcome.out, outcome.err) == ("", f"olympus-obs: Wrote {path}.\n")
    for blue_or_orange in ((31, 119, 180), (255, 127, 14)):
        assert (pixels == blue_or_orange).all(-1).sum() > 300


def test_svg_and_pdf(cli, runs, tmp_path):
    for name in ("curves.svg", "curves.pdf"):
        cli("plot", runs / "a", "--keys", "loss", "-o", tmp_path / name)
    root = ElementTree.parse(tmp_path / "curves.svg").getroot()
    assert root.tag == "{http://www.w3.org/2000/svg}svg"
    assert any("#1f77b4" in element.get("style", "") for element in root.iter())
    assert (tmp_path / "curves.pdf").read_bytes().startswith(b"%PDF")


def test_plot_runs_draws_the_logs_numbers(runs):
    logged = map(json.loads, (runs / "a/metrics.jsonl").read_text().splitlines())
    loss, accuracy = plot_runs(str(runs / "a")).axes
    training, validation = (line.get_xydata().tolist() for line in loss.lines)
    assert (loss.get_title(), accuracy.get_title()) == ("loss", "accuracy")
    assert training == [[r["global_step"], r["loss"]] for r in logged if r["kind"] == "step"]
    assert validation == [[50, 0.9], [100, 0.4], [150, 0.8]]


def test_plot_runs_takes_a_list_and_one_key_and_shows_in_a_notebook(runs):
    figure = plot_runs([runs / "b", runs / "a"], keys="lr")
    assert [line.get_ydata()[0] for line in figure.axes[0].lines] == [0.00003, 0.1]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["b", "a"]
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_plot_runs_needs_a_folder():
    with pytest.raises(ValueError, match="got no folder"):
        plot_runs([])


def counted(folder):
    rows = [
        row("step", n, loss=10.0**-n, samples_seen=32 * n, tokens_seen=n**2, elapsed_seconds=n / 8)
        for n in range(1, 6)
    ]
    return write_run(folder, rows)


@pytest.mark.parametrize(("x", "last"), [("samples", 160), ("tokens", 25), ("seconds", 0.625)])
def test_other_axes(cli, tmp_path, x, last):
    (axes,) = plot_runs(counted(tmp_path), x=x).axes
    assert (axes.get_xlabel(), axes.lines[0].get_xdata()[-1]) == (x, last)
    assert cli("plot", tmp_path, "--x", x).out.splitlines()[-1] == f"against {x}"


def test_a_run_that_lacks_the_axis_is_named(refusal, runs):
    counted(runs / "new")
    assert "samples_seen) is missing in a, b:" in refusal("plot", runs, "--x", "samples")
    assert "missing in new: no epoch has ended" in refusal("plot", runs, "--x", "epoch")


def test_a_log_axis(cli, tmp_path):
    assert plot_runs(counted(tmp_path), log_y=True).axes[0].get_yscale() == "log"
    append(tmp_path, [row("step", 6, loss=0.0)])
    outcome = cli("plot", tmp_path, "--log-y")
    labels = [line.partition("┤")[0] for line in outcome.out.splitlines() if "┤" in line]
    assert [round(math.log10(float(label))) for label in labels] == [-1, -2, -3, -4, -5]
    assert "zero or less in: loss." in outcome.err


@pytest.mark.parametrize(
    "option", [{"x": "time"}, {"smooth": 0.9}, {"smooth": 0}, {"log_y": "no"}, {"over": 3}]
)
def test_plot_runs_names_a_wrong_option(runs, option):
    with pytest.raises(
        (TypeError, ValueError), match=f"plot_runs: {next(iter(option))} (is|must be)"
    ):
        plot_runs(runs, **option)


def test_a_narrow_log_axis_is_labelled_from_end_to_end(tmp_path):
    write_run(tmp_path, [row("step", 1, loss=0.7), row("step", 2, loss=1.9)])
    figure = plot_runs(tmp_path, log_y=True)
    figure.draw_without_rendering()
    (axes,) = figure.axes
    assert axes.get_yscale() == "log"
    assert {"0.8", "1.0", "1.4", "1.8"} <= {label.get_text() for label in axes.get_yticklabels()}
