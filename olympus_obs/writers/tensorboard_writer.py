"""Event files for TensorBoard, kept in step with `metrics.jsonl`."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from itertools import count, islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from ..problems import require
from ..runs.folder import own_file
from ..runs.info import flat_parameters
from ..runs.rows import ROWS_FILE, Row, iter_rows
from .tracked import as_text, encodable, media_files, numbers_and_texts, read_histogram
from .writers import Writer

_FILE_PREFIX = "events.out.tfevents."
#: Records at the start of each file. After them, each row is one record.
_PREAMBLE = 3
#: A record's bytes before its event (a length, and a checksum of that) and after (a checksum).
_HEAD, _TAIL = 12, 4


class TensorBoardWriter(Writer):
    """Writes to `tensorboard/<start of the run's id>` in the run's folder.

    Numbers, texts, pictures and histograms are shown by global step, and parameters in the
    HParams tab. It needs the extra `tensorboard`.

    Example:
        oo.Logger("runs/a", writers=[oo.TensorBoardWriter()])
    """

    def __init__(self) -> None:
        require("tensorboard.summary.writer.record_writer", "tensorboard")
        require("tensorboard.plugins.hparams.summary_v2", "tensorboard")
        self._file: BinaryIO

    def open(self, directory: Path, info: Mapping[str, Any], kept_rows: int) -> None:
        """A resume starts a new event file that holds just the rows that the log kept.

        Marking the restart would not do: it cannot bring back what a killed process had not
        flushed.

        Args:
            directory: The run's folder.
            info: The contents of `run.json`.
            kept_rows: How many of the log's rows are from before the resume.
        """
        from tensorboard.summary.writer.record_writer import RecordWriter

        if hasattr(self, "_file"):  # The last trial may have ended without closing it.
            self._file.close()
        self._directory = directory
        folder = directory / "tensorboard" / info["id"][:8]
        folder.mkdir(parents=True, exist_ok=True)
        earlier = sorted(folder.glob(_FILE_PREFIX + "[0-9]" * 10))
        # A running TensorBoard moves on only to a file whose name sorts later.
        number = int(earlier[-1].suffix[1:]) + 1 if earlier else 1
        self._file = (folder / f"{_FILE_PREFIX}{number:010}").open("xb")
        self._records = RecordWriter(self._file)
        self._write_preamble(info)
        if kept_rows:
            self._carry_over(islice(iter_rows(own_file(directory, ROWS_FILE)), kept_rows), earlier)
        self.flush()
        for path in earlier:  # A running TensorBoard would wait for a deleted file for ever.
            path.write_bytes(b"")

    def write(self, row: Row) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        numbers, texts = numbers_and_texts(row)
        summary = Summary()
        for name, number in numbers.items():
            summary.value.add(tag=name, simple_value=number)
        for name, text in texts.items():
            _add_text(summary, name, text)
        for name, kind, path in media_files(row, self._directory):
            _ADD_MEDIA[kind](summary, name, path)
        self._write_event(step=row["global_step"], summary=summary)

    def flush(self) -> None:
        self._file.flush()

    def close(self, status: str) -> None:
        self._file.close()

    def _write_preamble(self, info: Mapping[str, Any]) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        parameters = {
            encodable(name): value if isinstance(value, int | float) else as_text(value)
            for name, value in flat_parameters(info["parameters"]).items()
        }
        trial = encodable(f"{info['name']} {info['id'][:8]}")
        self._write_event(file_version="brain.Event:2")
        # Makes a running TensorBoard forget what it read from the earlier file.
        self._write_event(step=0, session_log={"status": "START"})
        self._write_event(summary=hparams_pb(parameters, trial) if parameters else {})

    def _write_event(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def _carry_over(self, rows: Iterator[Row], earlier: list[Path]) -> None:
        """A copied record keeps its wall time, and spares checksums that are slow in Python."""
        with closing(_row_records(earlier[-1:])) as records:
            for row in rows:
                step, record = next(records, (None, b""))
                if step == row["global_step"]:
                    self._file.write(record)
                else:
                    self.write(row)


def _add_text(summary: Any, name: str, text: str) -> None:
    value = summary.value.add(tag=name)
    value.metadata.plugin_data.plugin_name = "text"
    value.tensor.dtype = "DT_STRING"
    value.tensor.string_val.append(text.encode())


def _add_verbatim(summary: Any, name: str, path: Path) -> None:
    """TensorBoard reads a text as Markdown, where an indented block is shown as it is."""
    lines = path.read_text("utf-8", "replace").split("\n")
    _add_text(summary, name, "\n".join(f"    {line}" for line in lines))


def _add_image(summary: Any, name: str, path: Path) -> None:
    png = path.read_bytes()
    width, height = (int.from_bytes(png[at : at + 4]) for at in (16, 20))  # PNG's header.
    image = {"width": width, "height": height, "encoded_image_string": png}
    summary.value.add(tag=name, image=image)


def _add_histogram(summary: Any, name: str, path: Path) -> None:
    from tensorboard.util.tensor_util import make_tensor_proto

    edges, counts, not_finite = read_histogram(path)
    bins = [[*ends, count] for ends, count in zip(pairwise(edges), counts, strict=True)]
    value = summary.value.add(tag=name, tensor=make_tensor_proto(np.array(bins, np.float64)))
    value.metadata.plugin_data.plugin_name = "histograms"
    if not_finite:
        summary.value.add(tag=f"{name}/not_finite", simple_value=not_finite)


_ADD_MEDIA: dict[str, Callable[[Any, str, Path], None]] = {
    "image": _add_image,
    "text": _add_verbatim,
    "histogram": _add_histogram,
    "file": lambda summary, name, path: _add_text(summary, name, encodable(path.name)),
}


def _row_records(paths: list[Path]) -> Generator[tuple[int, bytes], None, None]:
    """Each row's step and bytes, up to where a kill or a power cut ended the file."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

    for path in paths:
        with path.open("rb") as file:
            for index in count():
                head = file.read(_HEAD)
                if head[8:] != masked_crc32c(head[:8]).to_bytes(4, "little"):
                    break
                size = int.from_bytes(head[:8], "little")
                body = file.read(size + _TAIL)
                if len(body) < size + _TAIL or not any(body[size:]):
                    break
                if index >= _PREAMBLE:
                    yield Event.FromString(body[:size]).step, head + body
