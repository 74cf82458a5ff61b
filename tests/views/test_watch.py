import os
import re

import pytest

import olympus_obs as oo
from olympus_obs.runs.folder import RunFolder
from olympus_obs.runs.rows import ROWS_FILE, encode_row
from olympus_obs.views.watch import LineView, Watcher, follow
from olympus_obs.views.watch_screen import ScreenView
from tests.views.readers import without_colors
from tests.views.sample_runs import append, describe, row, write_run


def steps(first, last, loss=1):
    return [row("step", step, loss=loss) for step in range(first, last + 1)]


def printed(out):
    return [(int(step), int(loss)) for step, loss in re.findall(r"step (\d+)  loss (\d+)", out)]


class Job:
    """Writes to a folder, and holds its lock, as a training process does."""

    def __init__(self, directory, rows):
        self.directory = write_run(directory, rows, status="running")
        self.folder = RunFolder.claim(directory, self)

    def write(self, text):
        with (self.directory / ROWS_FILE).open("a") as file:
            file.write(text)

    def resume(self, step, rows=()):
        self.folder.hold()
        path = self.directory / ROWS_FILE
        os.truncate(path, sum(map(len, path.read_bytes().splitlines(keepends=True)[:step])))
        append(self.directory, rows)

    def finish(self, rows=()):
        append(self.directory, rows)
        describe(self.directory)
        self.folder.release()


def watch(path, view, *events, wait=100):
    """Follows `path`, with one of `events` in place of each sleep, and wants them all used."""
    pending = list(events)
    follow(Watcher(path, view), 1, wait, sleep=lambda _: pending.pop(0)())
    assert pending == []


def test_a_finished_run_gives_its_last_rows_and_ends(cli, tmp_path):
    outcome = cli("watch", write_run(tmp_path, steps(1, 30)))
    assert printed(outcome.out) == [(step, 1) for step in range(21, 31)]
    assert outcome.err == f"olympus-obs: Status of {tmp_path}: complete.\n"


def test_a_row_written_in_pieces_is_printed_once(capsys, tmp_path):
    job = Job(tmp_path, steps(1, 1))
    line = encode_row(row("step", 2, loss=1))
    pieces = [lambda piece=piece: job.write(piece) for piece in (line[:9], line[9:-1], "\n")]
    watch(tmp_path, LineView(None), *pieces, lambda: job.finish(steps(3, 3)))
    assert printed(capsys.readouterr().out) == [(1, 1), (2, 1), (3, 1)]


@pytest.mark.parametrize("regrown_to", [2, 3, 4, 6], ids=["cut", "shorter", "same size", "longer"])
def test_it_follows_a_kill_and_a_resume(capsys, tmp_path, regrown_to):
    job = Job(tmp_path, steps(1, 4))
    watch(
        tmp_path,
        LineView(None),
        lambda: job.write('{"kind":"st'),
        job.folder.release,
        lambda: job.resume(2, steps(3, regrown_to, loss=2)),
        lambda: job.finish(steps(regrown_to + 1, 7, loss=2)),
    )
    out, err = capsys.readouterr()
    assert printed(out) == [(n, 1) for n in range(1, 5)] + [(n, 2) for n in range(3, 8)]
    assert re.findall(r": (\w+)\.", err) == ["running", "interrupted", "running", "complete"]
    assert err.count("went back to step 2") == 1


def test_the_screen_forgets_what_a_resume_took_back(capsys, tmp_path, terminal):
    pytest.importorskip("plotext")
    terminal(80, 24)
    job = Job(tmp_path, steps(1, 2) + steps(3, 4, loss=777))
    watch(tmp_path, ScreenView(None), lambda: job.resume(2, steps(3, 9, loss=5)), job.finish)
    frames = without_colors(capsys.readouterr().out).split("\x1b[H")[1:]
    assert ["777" in frame for frame in frames] == [True, False, False]
    assert "complete   step 9" in frames[-1]


def test_the_screen_fits_and_the_terminal_is_given_back(cli, runs, terminal):
    pytest.importorskip("plotext")
    terminal(80, 24)
    _, last_frame = cli("watch", runs / "a").out.split("\x1b[?25h\x1b[?1049l")
    lines = without_colors(last_frame).splitlines()
    assert lines[0] == "a   complete   epoch 3   step 150"
    assert 15 < len(lines) < 24
    assert max(map(len, lines)) <= 80


def test_a_fresh_start_in_the_same_folder_is_shown_from_its_top(capsys, tmp_path):
    job = Job(tmp_path, steps(1, 2))
    watch(tmp_path, LineView(None), lambda: write_run(tmp_path, steps(1, 2), id="another"))
    job.folder.release()
    out, err = capsys.readouterr()
    assert printed(out) == [(1, 1), (2, 1)] * 2
    assert "A new run has started" in err


def test_a_search_is_followed_from_trial_to_trial_until_the_wait_is_over(capsys, tmp_path):
    jobs = [Job(tmp_path / "trial-1", steps(1, 1))]
    watch(
        tmp_path,
        LineView(None),
        lambda: jobs[0].finish(steps(2, 2)),
        lambda: jobs.append(Job(tmp_path / "trial-2", steps(1, 1, loss=2))),
        lambda: jobs[1].finish(),
        lambda: None,
        wait=1,
    )
    assert printed(capsys.readouterr().out) == [(1, 1), (2, 1), (1, 2)]


def test_a_live_job_may_yet_log_a_key(capsys, tmp_path):
    job = Job(tmp_path, steps(1, 2))
    watch(tmp_path, LineView(["score"]), lambda: job.finish([row("result", 2, score=9)]))
    out, err = capsys.readouterr()
    assert out == "[result]  step 2  score 9\n"
    assert "Waiting for score. Logged so far: loss." in err


def test_it_ends_when_the_logs_are_moved_away(tmp_path, capsys):
    job = Job(tmp_path, steps(1, 2))

    def move():
        for path in tmp_path.glob("*.json*"):
            path.unlink()

    watch(tmp_path, LineView(None), move, job.folder.release)
    assert "moved or deleted" in "".join(capsys.readouterr())


def test_it_does_not_wait_for_a_run_that_stopped_early(tmp_path):
    obs = oo.ObserverList(oo.Loss(), oo.EarlyStopping("loss"), oo.Logger(tmp_path))
    for _ in obs.epochs(9):
        obs.record(loss=1)
    assert Watcher(tmp_path, LineView(None)).is_over
