import csv
import errno
import os

import pytest

import olympus_obs as oo
from olympus_obs.reporting import csv_writer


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
