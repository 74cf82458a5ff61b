import base64
from xml.etree import ElementTree

import pytest

from tests.cli.readers import Page
from tests.cli.sample_runs import write_run

pytest.importorskip("jinja2")
pytest.importorskip("matplotlib")


@pytest.fixture
def report(cli, tmp_path):
    def run(*arguments):
        assert cli("report", *arguments, "--output", tmp_path / "page.html").out == ""
        return Page((tmp_path / "page.html").read_text(encoding="utf-8"))

    return run


def test_the_page_has_curves_tables_and_parameters_and_needs_no_other_file(report, runs):
    page = report(runs, "--keys", "validation_loss", "--sort", "optimizer.lr", "--title", "Rates")
    assert "Rates" in page.texts
    assert [line[:4] for line in page.tables[0]] == [
        ["run", "status", "optimizer.lr", "best validation_loss"],
        ["b", "complete", "3e-05", "0.5000"],
        ["a", "complete", "0.1", "0.4000"],
    ]
    assert sum(["seed", "7"] in table for table in page.tables) == 2
    assert [len(table) for table in page.tables if table[0][0] == "epoch"] == [4, 4]
    (address,) = [found[n] for _, found in page.elements for n in ("src", "href") if n in found]
    svg = base64.b64decode(address.removeprefix("data:image/svg+xml;base64,"), validate=True)
    assert ElementTree.fromstring(svg).tag.endswith("svg")


def test_a_run_that_has_logged_nothing_still_has_a_page(report, tmp_path):
    page = report(write_run(tmp_path / "fresh", [], parameters={"seed": 1}))
    assert page.tables[1] == [["parameter", "value"], ["seed", "1"]]
    assert page.all("img") == []
