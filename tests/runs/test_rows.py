import codecs
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from olympus_obs.runs import rows as module
from olympus_obs.runs.info import FORMAT_VERSION
from olympus_obs.runs.rows import (
    MAX_LINE_BYTES,
    POSITION_KEYS,
    ROWS_FILE,
    Cursor,
    decode_row,
    decode_together,
    encode_row,
    encode_rows,
    iter_batches,
    iter_rows,
    read_log,
)
from tests.views.sample_runs import describe, row, write_run

ROWS = [row("step", step, 1, loss=1 / step, note="é") for step in range(1, 31)]
LOG = "".join(map(encode_row, ROWS)).encode()

lookalikes = st.sampled_from(["NaN", "Infinity", "-Infinity", "\\NaN", "\\\\-Infinity", "a NaN"])
# One of each kind. For all of Unicode, Hypothesis would first spend seconds on a table.
letters = st.sampled_from('aNI "\\{},:\0\t\n\r\x1b\x7f\x85é\u2028\ufeff\U0001f600')
texts = st.lists(letters, max_size=8).map("".join)
scalars = st.floats() | st.integers() | st.booleans() | st.none() | texts | lookalikes
names = (texts | lookalikes).filter(lambda name: name not in POSITION_KEYS)


def nested(items):
    return st.lists(items) | st.dictionaries(names, items)


values = st.dictionaries(names, st.recursive(scalars, nested, max_leaves=4), max_size=3)
quick = settings(max_examples=60, deadline=None, database=None)


@pytest.fixture(params=[100, module.BLOCK_BYTES], ids=["many blocks", "one block"])
def log(request, tmp_path, monkeypatch):
    monkeypatch.setattr(module, "BLOCK_BYTES", request.param)
    return tmp_path / ROWS_FILE


@quick
@given(values)
def test_a_row_is_one_line_of_strict_json_and_comes_back_the_same(values):
    original = row("step", 1) | values
    line = encode_row(original)
    assert line.splitlines(keepends=True) == [line]
    assert json.loads(line, parse_constant=pytest.fail).keys() == original.keys()
    # By repr, since NaN differs from itself and True equals 1.
    assert repr(decode_row(line.encode())) == repr(original)
    assert repr(decode_together(line.encode() * 2)) in (repr([original] * 2), "None")
    assert encode_rows([original] * 2) == line * 2


def test_ordinary_blocks_take_the_fast_path():
    assert decode_together(LOG) == [json.loads(line) for line in LOG.splitlines()]
    assert decode_together(LOG.replace(b"\n", b"\r\n")) == ROWS


@pytest.mark.parametrize(
    "block",
    [
        b'{"kind":"step","global_step":1,\n"epoch":1}\n',
        b'{"kind":"step","global_step":1,"epoch":1},{"kind":"step","global_step":2,"epoch":1}\n',
        b'{"kind":"step","global_step":1,"epoch":1,"x":[1\n{"kind":"step"}]}\n',
        b'{"kind":"step","global_step":1,"epoch":1},5\n',
    ],
)
def test_the_fast_path_accepts_nothing_that_the_plain_one_refuses(block):
    assert decode_together(block) is None
    with pytest.raises(ValueError):
        decode_row(block.splitlines()[0])


def test_read_log_gives_floats_that_are_not_finite(tmp_path):
    write_run(tmp_path, [row("step", 1, a=math.nan, b=math.inf, c=[-math.inf], d="NaN")])
    (found,) = read_log(str(tmp_path))
    assert math.isnan(found["a"])
    assert (found["b"], found["c"], found["d"]) == (math.inf, [-math.inf], "NaN")


def test_read_log_refuses_a_newer_format(tmp_path):
    describe(write_run(tmp_path, ROWS), version=FORMAT_VERSION + 1)
    with pytest.raises(ValueError, match="Upgrade olympus_obs"):
        read_log(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        LOG.replace(b"\n", b"\r\n"),
        codecs.BOM_UTF8 + LOG,
        b"\n" + LOG.replace(b"\n", b"\n \n\n"),
        codecs.BOM_UTF8 + LOG.replace(b"\n", b"\r\n\r\n"),
        LOG.rstrip(),
        "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in ROWS).encode(),
    ],
    ids=["crlf", "bom", "blank lines", "all three", "no last newline", "spaces and raw UTF-8"],
)
def test_other_spellings_read_the_same(log, content):
    log.write_bytes(content)
    assert list(iter_rows(log)) == ROWS


def test_a_last_line_cut_anywhere_is_skipped_and_read_once_it_is_whole(log):
    last = json.dumps(ROWS[0], ensure_ascii=False).encode() + b"\n"
    for cut in range(len(last) - 1):
        cursor = Cursor()
        log.write_bytes(LOG + last[:cut])
        assert [each for batch in iter_batches(log, cursor) for each in batch] == ROWS
        log.write_bytes(LOG + last)
        assert list(iter_batches(log, cursor)) == [[ROWS[0]]]


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (b'{"kind":"step","glo', "no valid JSON"),
        (b"\0" * 20, "no valid JSON"),
        (b'{"kind":"\xff"}', "not UTF-8"),
        (b"[1, 2]", "a row is an object"),
        (b'{"loss":1}', "a row is an object"),
        (b'{"kind":"step","global_step":"7","epoch":1}', "global_step is '7', not a whole number"),
        (b'{"kind":"Step","global_step":7,"epoch":1}', "kind is 'Step', not one of step, epoch"),
        (b"[" * 100_000, "recursion"),
    ],
    ids=["torn", "zeros", "bytes", "list", "no position", "text step", "kind", "deep"],
)
def test_a_damaged_line_is_named_by_number(log, damage, reason):
    log.write_bytes(LOG + b"\n" + damage + b"\n" + LOG)
    with pytest.raises(ValueError, match=f"line 32 is damaged: .*{reason}"):
        list(iter_rows(log))


@pytest.mark.parametrize("ending", [b"\n", b"\r\n", b""])
def test_a_line_may_be_16_mb_and_no_more(tmp_path, ending):
    path = tmp_path / ROWS_FILE
    line = encode_row(row("step", 1)).encode().rstrip()
    path.write_bytes(LOG + line.ljust(MAX_LINE_BYTES) + ending)
    assert list(iter_rows(path)) == [*ROWS, row("step", 1)]
    path.write_bytes(LOG + line.ljust(MAX_LINE_BYTES + 1) + ending)
    with pytest.raises(ValueError, match="line 31: longer than the limit of 16 MB"):
        list(iter_rows(path))


def test_a_cursor_notices_a_log_that_was_cut_and_has_regrown(log):
    cursor = Cursor()
    log.write_bytes(LOG)
    list(iter_batches(log, cursor))
    log.write_bytes(LOG + LOG)
    assert cursor.is_valid(log)
    log.write_bytes(LOG.replace(b'"global_step":29', b'"global_step":28') + LOG)
    assert not cursor.is_valid(log)
    log.unlink()
    assert not cursor.is_valid(log)


@pytest.mark.parametrize("given", [None, "s3://b/run", __file__])
def test_what_is_no_runs_folder_is_named(given):
    with pytest.raises((TypeError, ValueError, OSError), match="read_log: directory"):
        read_log(given)
