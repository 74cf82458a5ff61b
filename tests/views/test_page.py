import base64
import io
import json
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.views.readers import Page
from tests.views.sample_runs import append, describe, row, write_run

pytest.importorskip("jinja2")
pytest.importorskip("matplotlib")
pillow = pytest.importorskip("PIL.Image")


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
    assert page.tables[-1] == [["parameter", "value"], ["seed", "1"]]
    assert page.all("img") == []


def write_media(folder, suffix, contents):
    """A run that published `sample` at steps 1, 2 and so on."""
    paths = [f"media/sample-step{n}-{n}.{suffix}" for n in range(1, len(contents) + 1)]
    write_run(folder, [row("result", n, sample=path) for n, path in enumerate(paths, 1)])
    (folder / "media").mkdir()
    for path, content in zip(paths, contents, strict=True):
        (folder / path).write_bytes(content)
    return folder


def png(pixels):
    pillow.fromarray(np.asarray(pixels, np.uint8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def pictures(page):
    return {i["alt"]: base64.b64decode(i["src"].partition(",")[2]) for i in page.all("img")}


def test_pictures_come_by_step_and_a_bad_file_costs_only_itself(cli, tmp_path):
    files = [png([[n]]) for n in range(5)]
    run = write_media(tmp_path / "run", "png", files)
    (run / "media/sample-step2-2.png").unlink()
    (run / "media/sample-step3-3.png").write_bytes(files[2][:40])
    (run / "media/sample-step4-4.png").rename(tmp_path / "private.png")
    (run / "media/sample-step4-4.png").symlink_to(tmp_path / "private.png")
    err = cli("report", run, "-o", tmp_path / "page.html").err
    page = Page((tmp_path / "page.html").read_text())
    assert pictures(page) == {"sample step 1": files[0], "sample step 5": files[4]}
    assert "sample-step2-2.png is missing" in err
    assert "2 more" in err


def test_many_large_pictures_are_chosen_and_compressed(report, tmp_path, monkeypatch):
    monkeypatch.setattr("olympus_obs.views.gallery._PICTURE_BYTES", 200_000)
    noise = png(np.random.default_rng(0).integers(256, size=(64, 64, 3)))
    page = report(write_media(tmp_path / "run", "png", [noise] * 95))
    shown = pictures(page)
    assert list(shown) == [f"sample step {n}" for n in range(1, 96, 2)]
    assert sum(map(len, shown.values())) <= 200_000 < 48 * len(noise)
    assert pillow.open(io.BytesIO(shown["sample step 95"])).size == (64, 64)
    assert any("48 of 95, evenly spaced" in text and "Compressed" in text for text in page.texts)


def test_text_stays_text(report, tmp_path):
    texts = ["</pre><script>alert(1)</script>\n  λ &amp; \x1b[31m", "long " * 2000]
    page = report(write_media(tmp_path / "run", "txt", [text.encode() for text in texts]))
    assert page.all("script") == []
    assert texts[0].replace("\x1b", "\\x1b") in page.texts
    assert any(text.endswith("(the rest is in media/sample-step2-2.txt)") for text in page.texts)


def test_histograms_are_drawn_by_step_with_what_is_not_finite(report, tmp_path):
    good = [{"edges": [0, 1, 2], "counts": [3, n], "not_finite": n} for n in (0, 7)]
    files = [json.dumps(each).encode() for each in (*good, {"edges": [0], "counts": [1, 2]})]
    page = report(write_media(tmp_path / "run", "json", files), "--keys", "sample")
    (svg,) = pictures(page).values()
    assert b"2 (7 not finite)" in svg
    assert any("sample-step3-3.json cannot be read" in text for text in page.texts)


def test_over_gives_the_page_a_row_and_a_curve_for_each_group(report, runs):
    page = report(runs, "--over", "optimizer.lr", "--keys", "validation_loss")
    assert page.tables[0][1][:3] == ["2", "complete", "0.4500 ± 0.0707"]
    assert "mean (n=2)" in page.texts


def test_at_best_and_the_means_over_seeds(report, runs):
    for seed, name in enumerate("ab"):
        describe(runs / name, parameters={"seed": seed})
        append(runs / name, [row("result", 150, 3, test_score=seed / 2)])
    page = report(runs, "--at-best", "validation_loss", "--keys", "loss", "test_score")
    assert page.tables[0][0][3:5] == ["loss", "test_score (measured once)"]
    assert page.tables[0][1][3:5] == ["0.5000", "0"]
    assert page.tables[1][1][3] == "0.2500 ± 0.3536"


def test_the_hardest_samples_are_pictures_if_their_inputs_are(report, tmp_path):
    pixels = np.arange(6, dtype=np.uint8).reshape(2, 3)
    picture = {"shape": [2, 3, 1], "pixels": base64.b64encode(pixels).decode()}
    samples = [
        {"index": 17, "loss": 9.5, "target": 1, "prediction": 0, "picture": picture},
        {"index": None, "loss": 2.0, "target": 0.5, "prediction": None},
    ]
    hardest = {"validation": {"global_step": 5, "epoch": 1, "samples": samples}}
    classes = {"validation": ["cat", "<dog>"]}
    page = report(write_run(tmp_path / "run", [], hardest_samples=hardest, classes=classes))
    (content,) = pictures(page).values()
    assert np.array_equal(pillow.open(io.BytesIO(content)), pixels)
    assert "#17, loss 9.500\ntarget: <dog>\npredicted: cat" in page.texts
    assert "loss 2.000\ntarget: 0.5000" in page.texts


def test_a_confusion_matrix_too_large_for_a_terminal_has_its_names_here(report, tmp_path):
    rows = [row("result", 1, validation_confusion_matrix=np.eye(20, dtype=int).tolist())]
    classes = {"validation": [f"kind {letter}" for letter in "abcdefghijklmnopqrst"]}
    page = report(write_run(tmp_path / "run", rows, classes=classes))
    assert ["19 kind t", *"0" * 19, "1"] in page.tables[1]
