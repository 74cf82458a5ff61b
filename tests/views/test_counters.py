"""The Logger's counters are no results, and a user's own value of the same name is one."""

import pytest

import olympus_obs as oo
from tests.views.readers import cells, records, strict_json
from tests.views.sample_runs import row, write_run

ROWS = [
    row("epoch", 5, 1, loss=0.5, samples_seen=40, tokens_seen=300, lr=0.1),
    row("epoch", 10, 2, loss=0.25, samples_seen=80, tokens_seen=700, lr=0.1),
]


@pytest.mark.parametrize(
    ("info", "own"),
    [
        ({}, []),
        ({"own_values": ["tokens_seen"]}, ["tokens_seen"]),
        ({"version": 1}, ["samples_seen", "tokens_seen"]),
    ],
)
def test_only_the_users_own_are_shown_unasked(cli, tmp_path, info, own):
    write_run(tmp_path, ROWS, **info)
    (line,) = records(cli("compare", tmp_path, "--format", "csv").out)
    assert [name for name in line if "_seen" in name] == [f"last {name}" for name in own]
    (entry,) = strict_json(cli("compare", tmp_path, "--format", "json").out)
    assert list(entry["last"]) == ["loss", *own]
    shown = cells(cli("show", tmp_path).out)
    assert [line[0] for line in shown if line[0].endswith("_seen")] == own
    assert shown[-4] == ["epoch", "global_step", "loss", *own, "lr"]
    assert ("tokens_seen 700" in cli("watch", tmp_path).out) == bool(own)
    pytest.importorskip("matplotlib")
    assert [axes.get_title() for axes in oo.plot_runs(tmp_path).axes] == ["loss", *own]


def test_a_logger_marks_the_users_own_and_never_counts_under_their_names(cli, tmp_path):
    obs = oo.ObserverList(oo.Scalar("samples_seen", "last"), oo.Logger(tmp_path))
    for epoch in obs.epochs(2):
        for _ in obs.batches(range(3)):
            obs.record(samples_seen=1000 * epoch, batch_size=4, tokens=9)
        obs.publish(elapsed_seconds=7.5 * epoch)
    (entry,) = strict_json(cli("compare", tmp_path, "--format", "json").out)
    assert entry["last"] == {"samples_seen": 2000, "elapsed_seconds": 15.0}


def test_counters_come_last_for_programs_and_can_be_asked_for(cli, tmp_path):
    write_run(tmp_path, ROWS)
    header = cli("show", tmp_path, "--format", "csv").out.splitlines()[0]
    assert header == "epoch,global_step,loss,lr,samples_seen,tokens_seen"
    (line,) = records(cli("compare", tmp_path, "--keys", "tokens_seen", "--format", "csv").out)
    assert line["last tokens_seen"] == "700"
    pytest.importorskip("matplotlib")
    (curve,) = oo.plot_runs(tmp_path, keys="tokens_seen").axes[0].lines
    assert curve.get_ydata().tolist() == [300, 700]


def test_the_loggers_earlier_counts_are_not_taken_for_the_users_value(cli, tmp_path):
    rows = [*ROWS, row("result", 10, 2, tokens_seen=7), row("result", 15, 3, tokens_seen=9)]
    own = {"own_values": ["tokens_seen"], "own_since": {"tokens_seen": [10, 7]}}
    write_run(tmp_path, rows, **own)
    table = records(cli("show", tmp_path, "--format", "csv").out)
    assert [line["tokens_seen"] for line in table] == ["", "7", "9"]
