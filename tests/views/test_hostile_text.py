"""Names, keys and parameters that hold HTML, escape codes or formulas stay text."""

import csv
import io
import random

import pytest

from olympus_obs.views import markup
from olympus_obs.views.notebook import plot_runs
from tests.views.readers import Page, records, strict_json, without_colors
from tests.views.sample_runs import HOSTILE, write_hostile

SPELT = [
    text.replace("\x1b", "\\x1b")
    .replace("\x07", "\\x07")
    .replace("\n", "\\n")
    .replace("\u202e", "\\u202e")
    for text in HOSTILE
]
LABELS = [f"{number}/{text.replace('/', '')}" for number, text in enumerate(SPELT)]


@pytest.fixture
def hostile(tmp_path):
    return write_hostile(tmp_path / "hostile")


@pytest.mark.parametrize("command", ["show", "compare", "plot", "watch"])
def test_no_control_character_reaches_a_pipe(cli, hostile, command):
    if command == "plot":
        pytest.importorskip("plotext")
    for number, spelt in enumerate(SPELT):
        out, err = cli(command, *(hostile / str(number)).iterdir())
        assert spelt in out
        assert (out + err).replace("\n", "").isprintable()


def test_a_terminal_gets_only_our_own_colours(cli, hostile, terminal):
    pytest.importorskip("plotext")
    terminal(200)
    for command in ("compare", "plot"):
        out = cli(command, hostile).out
        assert "\x1b[31m" not in out
        assert without_colors(out).replace("\n", "").isprintable()
    assert HOSTILE[1] not in cli("watch", hostile / "1", "--wait", 0).out


def test_an_error_spells_out_the_keys_that_it_lists(refusal, hostile):
    assert SPELT[1] in refusal("show", hostile / "1", "--keys", "loss")


def test_csv_holds_no_formula_and_keeps_negative_numbers(cli, hostile):
    out = cli("compare", hostile, "--format", "csv").out
    fields = [field for line in csv.reader(io.StringIO(out)) for field in line]
    assert not [field for field in fields if field.startswith("=")]
    assert [each["run"].removeprefix("'") for each in records(out)] == LABELS
    assert [int(each["number"]) for each in records(out)] == [0, -1, -2, -3, -4, -5]


def test_json_keeps_the_text_exactly(cli, hostile):
    out = cli("compare", hostile, "--format", "json").out
    assert [each["name"] for each in strict_json(out)] == HOSTILE
    assert out.replace("\n", "").isprintable()


@pytest.mark.parametrize("form", ["html", "unsafehtml"])
def test_an_html_table(cli, hostile, form):
    page = Page(cli("compare", hostile, "--format", form).out)
    assert [line[0] for line in page.tables[0][1:]] == LABELS
    assert page.all("script") == []


def test_markdown_keeps_its_columns_and_gains_no_markup(cli, hostile):
    out = cli("compare", hostile, "--format", "markdown").out
    assert len({line.count("|") for line in out.splitlines()}) == 1
    assert "<" not in out
    assert r"\_a&#124;b \*c\* \[d\](e)" in out


@pytest.mark.parametrize("form", ["latex", "latex_raw", "latex_booktabs"])
def test_latex_gains_no_command(cli, hostile, form):
    out = cli("compare", hostile, "--format", form).out
    assert r"\$\textbackslash{}broken\{\$ \& 100\%" in out
    assert "{}[2cm]" in cli("show", hostile / "5", "--format", form).out


def test_the_page(cli, hostile, tmp_path):
    pytest.importorskip("matplotlib")
    path = tmp_path / "page.html"
    cli("report", hostile, "--keys", HOSTILE[0], "--title", HOSTILE[0], "--output", path)
    page = Page(path.read_text(encoding="utf-8"))
    assert page.all("script") == []
    assert [line[0] for line in page.tables[0][1:]] == LABELS
    assert page.all("img")[0]["alt"].startswith(HOSTILE[0])


def test_a_figure(hostile):
    pytest.importorskip("matplotlib")
    figure = plot_runs(hostile / "3", hostile / "4", keys=HOSTILE[3:5])
    figure.draw_without_rendering()  # Raises on a name that is taken for mathematics.
    assert [text.get_text() for text in figure.legends[0].get_texts()] == [
        f"{number}/{HOSTILE[number]}" for number in (3, 4)
    ]


def test_the_quick_layout_is_that_of_tabulate():
    choose = random.Random(0).choice
    texts = ["", " ", "a", " b c ", "0.50", "-", "a_long_name"]
    for _ in range(300):
        numeric = [choose([True, False]) for _ in range(choose([1, 2, 4]))]
        headers, *rows = ([choose(texts) for _ in numeric] for _ in range(choose([2, 4])))
        table = choose([headers, [""] * len(numeric)]), rows, numeric
        assert markup._simple(*table) == markup._tabulated(*table, "simple")
