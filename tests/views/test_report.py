import pytest

from olympus_obs.runs.history import Reading
from olympus_obs.views.layout import as_html, as_plain_text
from olympus_obs.views.report import RunOutcome, report_tables
from olympus_obs.views.splits import by_split
from tests.views.readers import Page

OUTCOME = RunOutcome(
    status="stopped",
    stop_reason="TimeLimit: 2 h are up",
    values={
        "loss": 0.25,
        "validation_loss": 0.5,
        "shifted_loss": 0.75,
        "step_time": 0.02,
        "samples_per_second": 1600.0,
        "eta": 90.0,
        "note": "<b>$x$</b>\x1b",
    },
    best={"validation_loss": Reading(0.4, 2000, 2)},
    modes={"validation_loss": "min", "shifted_loss": "min"},
    measured={"validation_loss", "shifted_loss", "note"},
    epoch=3,
    global_step=3000,
    tokens=1_250_000_000,
    seconds=7260,
    rates={"tokens": 1_250_000_000 / 7260},
    covered="epoch 3",
    annotations={"findings": [{"code": "diverging", "message": "Up. " * 40, "global_step": 9}]},
)


def test_the_layout():
    assert as_plain_text(report_tables(OUTCOME)[:3], 90).splitlines() == [
        "status   stopped",
        "reason   TimeLimit: 2 h are up",
        "trained  3 epochs, 3,000 steps, 1.25 billion tokens in 2 h 1 min",
        "speed    172,176 tokens/s, 2.42 s a step, 40 min 20 s an epoch, over the whole run",
        "batches  20 ms each (epoch 3)",
        "",
        "metric  train (epoch 3)  validation  shifted    best  where",
        "------  ---------------  ----------  -------  ------  -------------------------------",
        "loss             0.2500      0.5000   0.7500  0.4000  validation, epoch 2, step 2,000",
        "",
        "note  <b>$x$</b>\\x1b",
    ]


@pytest.mark.parametrize("width", [40, 60, 80])
def test_it_fits_and_loses_no_word(width):
    text = as_plain_text(report_tables(OUTCOME), width)
    assert max(map(len, text.splitlines())) <= width
    assert text.count("Up.") == 40


def test_a_number_stays_on_the_line_of_its_word():
    lines = as_plain_text(report_tables(OUTCOME)[1:2], 67).splitlines()
    assert [line.split("  ")[-1].strip() for line in lines[-2:]] == [
        "validation,",
        "epoch 2, step 2,000",
    ]


def test_a_notebook_gets_the_same_cells():
    tables = report_tables(OUTCOME)
    page = Page(as_html(tables))
    assert page.tables[1] == [tables[1].titles, *tables[1].texts]
    assert page.tables[2] == [["note", "<b>$x$</b>\\x1b"]]


@pytest.mark.parametrize(
    ("names", "measured", "expected"),
    [
        ("loss val_loss", "val_loss", {"train": ["loss"], "val": ["loss"]}),
        ("loss kl_loss", "kl_loss", {"train": ["loss"], "published": ["kl_loss"]}),
        ("loss train_loss", "train_loss", {"train": ["loss"], "published": ["train_loss"]}),
        ("g_f1 g_validation_f1", "g_validation_f1", {"train": ["f1"], "validation": ["f1"]}),
        ("train_f1 test/f1", "test/f1", {"train": ["f1"], "test": ["f1"]}),
    ],
)
def test_each_value_lands_in_one_column(names, measured, expected):
    splits = by_split(names.split(), measured.split(), ())
    assert {split: list(metrics) for split, metrics in splits.items()} == expected
