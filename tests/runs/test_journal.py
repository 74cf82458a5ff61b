import os
import shutil
import sys

import pytest

import olympus_obs as oo
from olympus_obs.runs.journal import Journal


def replace(path, data):
    path.with_name("new").write_bytes(data)
    os.replace(path.with_name("new"), path)


@pytest.fixture
def journal(tmp_path):
    journal = Journal(tmp_path / "run/log")
    for line in "abc":
        journal.append(f"{line}\n")
    yield journal
    journal.close()


@pytest.mark.parametrize("more", [[], ["d"]], ids=["at the end", "during the run"])
@pytest.mark.parametrize(
    ("touch", "kept"),
    [
        (lambda path: path.unlink(), "abc"),
        (lambda path: shutil.rmtree(path.parent), "abc"),
        (lambda path: path.rename(path.with_name("log.1")), "abc"),
        (lambda path: replace(path, path.read_bytes()), "abc"),
        (lambda path: replace(path, b"\xef\xbb\xbfa\r\n"), "abc"),
        (lambda path: replace(path, b"b"), "bc"),
        (lambda path: path.write_bytes(b"a\nc"), "ac"),
        (lambda path: path.write_text("a\nb\nc\n", "utf-16"), "abc"),
        (lambda path: path.write_bytes(b"a\rb\rc\r"), "abc"),
    ],
    ids=[
        *("removed", "folder removed", "renamed", "copied", "stale", "stale and edited"),
        *("in place", "UTF-16", "carriage returns"),
    ],
)
def test_lines_go_to_the_file_that_has_the_name(journal, touch, kept, more):
    touch(journal.path)
    for line in more:
        journal.append(f"{line}\n")
    journal.close()
    assert journal.path.read_text("utf-8-sig").split() == [*kept, *more]


@pytest.mark.parametrize("touch", [replace, lambda path, data: path.write_bytes(data)])
def test_a_file_with_other_contents_is_warned_of(journal, touch):
    touch(journal.path, b"x")
    with pytest.warns(oo.ObserverWarning, match="Another program changed"):
        journal.append("d\n")
    journal.append("e\n")
    assert journal.path.read_text() == "x\nd\ne\n"


@pytest.mark.parametrize(
    ("data", "number"),
    [
        (b"a\nb\nc\nc\n", 3),
        (b"c\nc\nd\n", 2),
        (b"x\r\n\r\na\r\nb\r\nc\r\nc", 4),
        (b"a\nb\nd", None),
    ],
)
def test_the_last_line_is_found_again(journal, data, number):
    journal.close()
    journal.path.write_bytes(data)
    assert journal.find(journal.checksum(), near=3) == number


def test_a_file_that_is_removed_just_after_a_resume_keeps_its_lines(journal, tmp_path):
    journal.rewind(2, lambda: tmp_path)
    journal.path.unlink()
    journal.append("d\n")
    assert journal.path.read_text() == "a\nb\nd\n"


def test_ctrl_c_just_after_a_write_is_not_blamed_on_another_program(journal):
    def interrupt(frame, event, function):
        if event == "c_return" and function.__name__ == "write":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sys.setprofile(interrupt)  # The error takes it off again.
        journal.append("d\n")
    journal.append("e\n")
    assert journal.path.read_text().split() == [*"abcde"]
