import io
import multiprocessing
import os
import re
import sys

import pytest
import tqdm

import olympus_obs as oo
from tests.writers.counting import train


class File(io.StringIO):
    flushed = ""

    def flush(self):
        self.flushed = self.getvalue()


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def frames(self):
        return [frame.strip() for frame in self.getvalue().split("\r") if frame.strip()]


def test_a_file_gets_a_few_flushed_plain_lines(timer):
    file = File()
    obs = oo.ObserverList(oo.Loss(), oo.Progress(file=file), timer=timer)
    for _ in obs.epochs(1):
        for _ in obs.batches(range(10_000)):
            timer.advance(0.01)
            obs.record(loss=0.5)
    lines = file.flushed.split("\n")[:-1]
    assert len(lines) == 4
    assert all(line.isprintable() for line in lines)
    assert re.fullmatch(
        r"epoch 1/1 \[300\d/10000\]  step 300\d  loss 0.5000  100.0 it/s  eta 0:01:10", lines[0]
    )


def test_a_loader_without_a_length_gets_no_percentage(timer):
    terminal = Terminal()
    obs = oo.ObserverList(oo.Progress(file=terminal), timer=timer)
    for _ in obs.epochs(2):
        for _ in obs.batches(n for n in range(7)):
            timer.advance(1)
    assert "%" not in terminal.getvalue()
    assert terminal.frames()[-1].startswith("epoch 2/2  step 14")


def test_the_bar_redraws_by_time_and_reads_values_only_then(timer):
    class Counting(oo.Observer):
        reads = 0

        def value(self):
            self.reads += 1
            return {}

    terminal, counting = Terminal(), Counting()
    obs = oo.ObserverList(oo.Loss(), counting, oo.Progress(2, 500, terminal), timer=timer)
    obs.start_train()
    for epoch in (1, 2):
        for step in range(500):
            timer.advance(1 / 256)
            obs.end_batch(step, None, {"loss": 2})
        obs.end_epoch(epoch)
    obs.end_train()
    assert counting.reads == 17
    assert re.fullmatch(
        r"epoch 2/2 \[13/500\]  step 513  51%\|.*\| loss 2.000  256.0 it/s  eta 2 s",
        terminal.frames()[9],
    )
    assert terminal.getvalue().count("\n") == 1


def test_the_bar_moves_during_a_long_validation_and_is_closed_by_an_exception(timer):
    terminal = Terminal()
    validation = oo.Validation(range(3), step=lambda batch: timer.advance(1) or {"loss": 1})
    obs = oo.ObserverList(validation, oo.Progress(file=terminal), timer=timer)
    try:
        for epoch in obs.epochs(2):
            obs.record(loss=1 / (2 - epoch))
    except ZeroDivisionError:
        assert terminal.getvalue().endswith("\n")
    assert {f"validation {n}/3" for n in (1, 2, 3)} == set(
        re.findall(r"validation \d/3", terminal.getvalue())
    )


@pytest.mark.parametrize("closed", ["pipe", "file", "pipe beside a terminal"])
def test_training_goes_on_when_its_output_has_closed(tmp_path, monkeypatch, closed):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as output:  # Closing it flushes, as Python does at exit.
        output.close() if closed == "file" else output.write("The user's own line")
        monkeypatch.setattr(sys, "stdout", output)
        monkeypatch.setattr(sys, "stderr", Terminal() if "terminal" in closed else output)
        obs = oo.ObserverList(oo.Loss(), oo.Progress(), oo.Logger(tmp_path, 2, console=True))
        train(obs)
        monkeypatch.undo()
    assert (obs.run.status, len(oo.read_log(tmp_path))) == ("complete", 6)


def test_a_path_is_no_file():
    with pytest.raises(TypeError, match="Progress: file"):
        oo.Progress(file="progress.txt")


def test_a_line_reaches_a_pipe_whose_encoding_lacks_its_letters():
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252")
    obs = oo.ObserverList(oo.Scalar("λ"), oo.Progress(file=pipe))
    for _ in obs.epochs(1):
        obs.record(λ=1.0)
    assert rb"\u03bb 1.000" in pipe.buffer.getvalue()


def test_a_bar_leaves_the_start_method_of_processes_open(monkeypatch):
    monkeypatch.setattr(multiprocessing.context._default_context, "_actual_context", None)
    monkeypatch.delattr(tqdm.tqdm, "_lock", raising=False)
    monkeypatch.delattr(tqdm.std.TqdmDefaultWriteLock, "mp_lock", raising=False)
    train(oo.ObserverList(oo.Progress(file=(terminal := Terminal()))))
    assert terminal.frames() and multiprocessing.get_start_method(allow_none=True) is None
