import csv
import errno
import os
from pathlib import Path

import pytest

import olympus_obs as oo
from olympus_obs.writers import csv_writer


def matches_the_log(folder):
    with (folder / "metrics.csv").open(newline="") as file:
        table = [
            {k: v for k, v in row.items() if v != ""} for row in csv.DictReader(file, strict=True)
        ]
    return table == [{k: str(v) for k, v in row.items()} for row in oo.read_log(folder)]


def test_a_new_column_each_row_is_not_a_new_file_each_row(tmp_path, monkeypatch):
    parsed = []
    iter_rows = csv_writer.iter_rows
    monkeypatch.setattr(
        csv_writer, "iter_rows", lambda p: (parsed.append(r) or r for r in iter_rows(p))
    )
    obs = oo.ObserverList(oo.Logger(tmp_path, 1000, writers=[oo.CSVWriter()]))
    for step in obs.steps(600):
        obs.publish(**{f"value {step}": step})
    assert matches_the_log(tmp_path)
    assert len(parsed) < 20 * 600  # Writing it anew each time parses 600 * 600.


def test_a_file_that_is_open_in_a_spreadsheet_catches_up(tmp_path, monkeypatch):
    def replace(source, target, replace=os.replace):
        if target.name == "metrics.csv" and 3 <= obs.clock.global_step < 6:
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace)
    obs = oo.ObserverList(oo.Loss(), oo.Logger(tmp_path, 1, writers=[oo.CSVWriter()]))
    with pytest.warns(oo.ObserverWarning, match="open in a spreadsheet") as caught:
        for step in obs.steps(8):
            assert matches_the_log(tmp_path) == (step not in (4, 5, 6))
            obs.record(loss=step)
            if step == 3:
                obs.publish(late=1)
    assert len(caught) == 1
    assert matches_the_log(tmp_path)


@pytest.mark.parametrize("last_step", [2, 4], ids=["at the end", "during the run"])
@pytest.mark.parametrize(
    "touch",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes().replace(b",", b";")),
        lambda path: path.write_bytes(path.read_bytes() + b"total,,,3\r\n"),
    ],
    ids=["removed", "semicolons", "a row added"],
)
def test_a_file_that_a_spreadsheet_saved_is_written_anew(tmp_path, touch, last_step):
    with oo.ObserverList(oo.Loss(), oo.Logger(tmp_path, 1, writers=[oo.CSVWriter()])) as obs:
        for step in range(1, last_step + 1):
            obs.end_batch(step, None, {"loss": step})
            if step == 2:
                touch(tmp_path / "metrics.csv")
    assert matches_the_log(tmp_path)


def test_the_last_runs_file_may_be_open_in_a_spreadsheet(tmp_path, monkeypatch):
    def rename(path, target, rename=Path.rename):
        if path.name == "metrics.csv":
            raise PermissionError(errno.EACCES, "Access is denied")
        rename(path, target)

    def run(steps):
        list(oo.ObserverList(oo.Logger(tmp_path, 1, writers=[oo.CSVWriter()])).steps(steps))

    run(2)
    monkeypatch.setattr(Path, "rename", rename)
    with pytest.warns(oo.ObserverWarning, match="open in a spreadsheet"):
        run(3)
    assert [len(oo.read_log(tmp_path / name)) for name in ("previous/1", "")] == [2, 3]
    assert matches_the_log(tmp_path)
