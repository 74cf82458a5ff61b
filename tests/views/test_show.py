import json
import math

import pytest
from tabulate import tabulate_formats

import olympus_obs as oo
from olympus_obs.runs.folder import RunFolder
from olympus_obs.views.layout import as_plain_text
from olympus_obs.views.report import RunOutcome, report_tables
from tests.views.readers import Page, cells, records, strict_json
from tests.views.sample_runs import MODES, describe, row, training, write_run


def test_it_gives_the_report_the_parameters_and_the_epochs(cli, runs):
    outcome = cli("show", runs / "a")
    facts, metrics, _, notes, parameters, epochs = map(cells, outcome.out.split("\n\n"))
    assert ["status", "complete"] in facts
    assert ["trained", "3 epochs, 150 steps in 1 min 15 s"] in facts
    assert metrics[0] == ["metric", "train (epoch 3)", "validation", "best", "where"]
    assert metrics[2] == ["loss", "0.3333", "0.8000", "0.4000", "validation, epoch 2, step 100"]
    assert notes == [["folder", str(runs / "a")]]
    assert parameters[2:] == [["optimizer.name", "sgd"], ["optimizer.lr", "0.1"], ["seed", "7"]]
    assert ["run_time", "0:01:15"] in cells(cli("show", runs / "a", "--table", "run").out)
    values = cells(cli("show", runs / "a", "--table", "values").out)
    assert ["validation_loss", "0.8000", "0.4000", "100", "2"] in values
    column = epochs[0].index("validation_loss")
    assert [line[column] for line in epochs[2:]] == ["0.9000", "0.4000", "0.8000"]
    assert outcome.err == ""


@pytest.mark.parametrize(("form", "delimiter"), [("csv", ","), ("tsv", "\t")])
def test_delimited_output_has_the_logs_numbers_unrounded(cli, runs, form, delimiter):
    logged = map(json.loads, (runs / "a/metrics.jsonl").read_text().splitlines())
    table = records(cli("show", runs / "a", "--format", form).out, delimiter)
    expected = [(each["epoch"], each["loss"]) for each in logged if each["kind"] == "epoch"]
    assert [(int(line["epoch"]), float(line["loss"])) for line in table] == expected


def test_json_holds_every_table(cli, runs):
    document = strict_json(cli("show", runs / "a", "--format", "json").out)
    assert document["run"]["status"] == "complete"
    assert document["parameters"] == {"optimizer": {"name": "sgd", "lr": 0.1}, "seed": 7}
    assert document["values"]["validation_loss"] == {
        "last": {"value": 0.8, "global_step": 150, "epoch": 3},
        "best": {"value": 0.4, "global_step": 100, "epoch": 2},
    }
    only = strict_json(cli("show", runs / "a", "--format", "json", "--table", "epochs").out)
    assert only == document["epochs"]
    assert [each["loss"] for each in only] == [1, 1 / 2, 1 / 3]


def test_bests_that_the_report_has_no_place_for_stand_below_it(cli, tmp_path):
    values = [(0.5, 0.75, 2.0), (0.25, 0.5, 3.0), (0.375, 0.625, 4.0)]
    rows = []
    for epoch, (loss, validation, shifted) in enumerate(values, 1):
        rows.append(row("epoch", epoch * 5, epoch, loss=loss))
        rows.append(row("result", epoch * 5, epoch, validation_loss=validation, far_loss=shifted))
        rows.append(row("epoch", epoch * 5, epoch, accuracy=epoch / 4))
    rows.append(row("step", 16, 4, accuracy=0.875, validation_accuracy=0.5))
    modes = MODES | {"far_loss": "min"}
    tables = map(cells, cli("show", write_run(tmp_path, rows, modes=modes)).out.split("\n\n"))
    assert next(table for table in tables if table[0][0] == "other values")[2:] == [
        ["loss", "0.2500", "epoch 2, step 10"],
        ["far_loss", "2.000", "epoch 1, step 5"],
    ]


def test_the_shares_of_the_time_fit_80_columns():
    parts = ("data", "forward", "backward", "optimizer", "evaluation", "other")
    outcome = RunOutcome("complete", {"lr": 0.1}, annotations={"time": dict.fromkeys(parts, 1)})
    last = as_plain_text(report_tables(outcome), 80).splitlines()[-1]
    assert last == "time       data 17%, forward 17%, backward 17%, optim 17%, eval 17%, other 17%"


def test_nan_is_shown_in_every_form(cli, tmp_path):
    write_run(tmp_path, [row("epoch", 1, 1, loss=0.5), row("epoch", 2, 2, loss=math.nan)])
    assert ["loss", "nan", "0.5000", "epoch 1, step 1"] in cells(cli("show", tmp_path).out)
    assert math.isnan(float(records(cli("show", tmp_path, "--format", "csv").out)[1]["loss"]))
    document = strict_json(cli("show", tmp_path, "--format", "json").out)
    assert math.isnan(float(document["epochs"][1]["loss"]))


@pytest.mark.parametrize("form", [*tabulate_formats, "markdown"])
def test_every_format_of_tabulate_is_taken(cli, runs, form):
    out = cli("show", runs / "a", "--table", "epochs", "--keys", "loss", "--format", form).out
    assert "0.3333" in out
    assert "accuracy" not in out


def test_html_markdown_and_latex_hold_the_same_cells(cli, runs):
    def show(form):
        return cli("show", runs / "a", "--table", "parameters", "--format", form).out

    expected = [["optimizer.name", "sgd"], ["optimizer.lr", "0.1"], ["seed", "7"]]
    markdown = [line.strip("|").split("|") for line in show("markdown").splitlines()]
    latex = [line[:-2].split("&") for line in show("latex").splitlines() if line.endswith("\\\\")]
    for table in (Page(show("html")).tables[0][1:], markdown[2:], latex[1:]):
        assert [[cell.strip() for cell in line] for line in table] == expected


def test_a_long_table_is_cut_for_people_and_whole_for_programs(cli, tmp_path):
    write_run(tmp_path, training([0.5] * 60, steps=1))
    outcome = cli("show", tmp_path, "--table", "epochs")
    assert [int(line[0]) for line in cells(outcome.out)[2:]] == list(range(11, 61))
    assert "last 50 of 60 rows" in outcome.err
    assert len(cells(cli("show", tmp_path, "--table", "epochs", "--rows", 0).out)[2:]) == 60
    assert len(records(cli("show", tmp_path, "--format", "csv").out)) == 60


@pytest.mark.parametrize("width", [40, 80, 200])
def test_in_a_terminal_tables_fit_and_lose_no_number(cli, runs, terminal, width):
    describe(runs / "a", parameters={"note": "a long remark " * 20, "x" * 90: 1})
    epochs = cli("show", runs / "a", "--table", "epochs").out
    terminal(width)
    out = cli("show", runs / "a").out
    assert max(map(len, out.splitlines())) <= width
    assert out.count("remark") == 20
    assert set(" ".join(epochs.splitlines()[2:]).split()) <= set(out.split())


def test_the_usual_epoch_table_is_one_block_at_80_columns(cli, runs, terminal):
    terminal(80)
    out = cli("show", runs / "a", "--table", "epochs").out
    assert cells(out)[-1] == ["3", "150", "0.3333", "0.8333", "0.8000", "0.6000", "0.1000", "25 s"]


def test_a_killed_job_is_told_from_a_live_one(cli, runs):
    describe(runs / "a", status="running")
    folder = RunFolder.claim(runs / "a", object())
    assert ["status", "running"] in cells(cli("show", runs / "a").out)
    assert ["time left", "about 30 s"] in cells(cli("show", runs / "a").out)
    folder.release()
    assert ["status", "interrupted"] in cells(cli("show", runs / "a").out)
    assert "30 s" not in cli("show", runs / "a").out


def test_findings_and_resumes_are_shown_and_a_changed_run_is_marked(cli, runs):
    findings = [{"code": "no-update", "message": "no-update: Nothing moves.", "global_step": 20}]
    resumes = [{"global_step": 50, "changed": {"lr": [0.1, 0.01]}, "replay": "equal"}]
    describe(runs / "a", findings=findings, resumes=resumes)
    lines = cells(cli("show", runs / "a").out)
    assert ["status", "complete, changed on a resume"] in lines
    assert ["finding", "no-update, at step 20: Nothing moves."] in lines
    assert ["resumed", "at step 50, replay equal; changed lr from 0.1 to 0.01"] in lines
    run = strict_json(cli("show", runs / "a", "--format", "json").out)["run"]
    assert (run["status"], run["findings"], run["resumes"]) == ("complete", findings, resumes)
    table = records(cli("compare", runs, "--format", "csv").out)
    assert [(r["status"], r["changed"]) for r in table] == [("complete", "lr"), ("complete", "")]


@pytest.mark.parametrize("resumes", ["twice", [3], [{"changed": {"lr": 0.1}}]])
def test_damaged_resumes_are_named(refusal, runs, resumes):
    describe(runs / "a", resumes=resumes)
    assert "run.json is damaged: resumes" in refusal("show", runs / "a")


@pytest.mark.parametrize(
    ("missing", "line"),
    [("metrics.jsonl", ["global_step", "0"]), ("run.json", ["status", "unknown"])],
)
def test_either_file_alone_is_a_run(cli, runs, missing, line):
    (runs / "a" / missing).unlink()
    assert line in cells(cli("show", runs / "a", "--table", "run").out)


def test_a_folder_of_runs_is_shown_as_their_comparison(cli, runs):
    outcome = cli("show", runs)
    assert outcome.out == cli("compare", runs).out
    assert "holds 2 runs" in outcome.err


def test_the_best_checkpoint_is_found_in_a_folder_that_has_moved(cli, runs):
    describe(runs / "a", best_checkpoint="checkpoints/5.pt")
    moved = (runs / "a").rename(runs / "moved")
    assert ["best checkpoint", str(moved / "checkpoints/5.pt")] in cells(cli("show", moved).out)


def test_time_a_rerun_and_the_scripts_lines_are_shown(cli, tmp_path):
    write_run(
        tmp_path,
        [row("result", 5, script_test_acc=91.0)],
        time={"data": 1.0, "forward": 2.98, "backward": 6.0, "evaluation": 0, "other": 0.02},
        rerun={"of": "runs/a", "verdict": "differs", "global_step": 1200, "cause": "No seed."},
        script_lines={"script_test_acc": "\x1b[1mTest acc: 91%"},
    )
    lines = cells(cli("show", tmp_path).out)
    assert ["time", "data 10%, forward 30%, backward 60%, other <1%"] in lines
    assert ["rerun", "of runs/a: differs from step 1,200. No seed."] in lines
    assert ["script_test_acc", "\\x1b[1mTest acc: 91%"] in lines


def test_a_metric_with_a_window_of_its_own_says_so(cli, tmp_path):
    write_run(tmp_path, [row("epoch", 5, 1, recent=0.5, loss=0.25)], windows={"recent": 50})
    assert ["recent (train: last 50 batches)", "0.5000"] in cells(cli("show", tmp_path).out)


def test_classes_and_the_hardest_samples_go_by_their_names(cli, runs):
    samples = [{"index": 17, "loss": "inf", "target": 1, "prediction": 0}] * 9
    hardest = {"validation": {"global_step": 150, "epoch": 3, "samples": samples}}
    describe(runs / "a", classes={"validation": ["cat", "dog\x07"]}, hardest_samples=hardest)
    lines = cells(cli("show", runs / "a").out)
    assert ["validation_confusion_matrix", "cat", "dog\\x07"] in lines
    assert ["cat", "3", "1"] in lines
    assert lines.count(["17", "inf", "dog\\x07", "cat"]) == 5


def test_a_secret_that_an_earlier_version_stored_is_in_no_view(cli, runs, tmp_path):
    for name in "ab":
        secret = f"{name}Zq81LmT0vXk29RbW"
        described = json.loads((runs / name / "run.json").read_text())
        described["parameters"] = {"wandb": {"api_key": secret}, "max_tokens": name}
        described["resumes"] = [{"global_step": 5, "changed": {"hf_token": ["old" + secret, "x"]}}]
        (runs / name / "run.json").write_text(json.dumps(described))
    texts = [repr(oo.read_runs(runs)), cli("diff", runs / "a", runs / "b").out]
    for command, path in (("show", runs / "a"), ("compare", runs)):
        texts += [cli(command, path).out, cli(command, path, "--format", "json").out]
    assert all("max_tokens" in text and "Zq81" not in text for text in texts)
