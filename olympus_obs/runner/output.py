"""Following what a script writes to standard output and error, and keeping it as `output.log`."""

from __future__ import annotations

import codecs
import io
import re
import sys
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import get_ident
from typing import Any

from ..masking import PrivateKeys, masked_text
from .messages import speaking

OUTPUT_FILE = "output.log"
#: The log keeps this many characters of the start of the output, of its end, and of one line.
MAX_HEAD, MAX_TAIL, MAX_LINE = 8_000_000, 2_000_000, 10_000

_CHUNK = 2**16
_ESCAPE = re.compile(r"\x1b\[[\d;?]*+[ -/]*+[@-~]|\x1b\][^\x07\x1b\n]*+(\x07|\x1b\\)|\x08++")
_CURSOR_UP = re.compile(r"\x1b\[\d*A\r?$")
_DIGIT = re.compile(r"\d")
_LONG_LINE = re.compile(f"(?m)^(.{{{MAX_LINE}}}).++")


class OutputLog:
    """Lines wait in memory until the run has a folder, and a long output's end until `close`."""

    def __init__(self) -> None:
        self._file: io.FileIO | None = None
        self._waiting: list[str] = []
        self._tail: deque[str] = deque()
        self._keys = PrivateKeys()
        self._room, self._tail_size, self._left_out = MAX_HEAD, 0, 0

    def open(self, path: Path) -> None:
        self._file = io.FileIO(path, "a+")
        self._write(self.take_waiting())

    def start_over(self) -> None:
        """What is in the file waits for another."""
        if self._file is not None:
            with self._file as file:
                file.seek(0)
                self._file, self._waiting = None, [file.readall().decode(errors="replace")]

    def take_waiting(self) -> str:
        waiting, self._waiting = self._waiting, []
        return "".join(waiting)

    def add(self, lines: str) -> None:
        lines = self._keys.masked(lines)
        if self._room > 0:
            self._room -= len(lines)
            self._write(lines)
            return
        self._tail.append(lines)
        self._tail_size += len(lines)
        while self._tail_size > MAX_TAIL:
            self._tail_size -= len(dropped := self._tail.popleft())
            self._left_out += dropped.count("\n")

    def _write(self, lines: str) -> None:
        if self._file is None:
            self._waiting.append(lines)
            return
        lines = masked_text(lines)  # Before the cut, which could leave half of a secret.
        if len(lines) > MAX_LINE:
            note = f" [olympus-obs: cut at the limit of {MAX_LINE:,} characters a line]"
            lines = _LONG_LINE.sub(rf"\1{note}", lines)
        self._file.write(lines.encode(errors="backslashreplace"))

    def close(self) -> None:
        if self._file is not None:
            if self._left_out:
                self._write(
                    f"[olympus-obs: {self._left_out:,} lines are left out here, at the limit of "
                    f"{(MAX_HEAD + MAX_TAIL) // 10**6} million characters]\n"
                )
            self._write("".join(self._tail))
            self._file.close()
        self._file = None


class Lines:
    """Puts the pieces that are written to one stream together, for each thread apart.

    Args:
        read: Gets each line, and whether it is a redraw: one that a carriage return replaces.
        keep: Gets whole lines, with the last of a line's redraws.
    """

    def __init__(self, read: Callable[[str, bool], None], keep: Callable[[str], None]) -> None:
        self._read, self._keep = read, keep
        self._begun: dict[int, str] = {}
        self._moved_up = False

    def add(self, text: str) -> None:
        if len(text) > _CHUNK:
            for start in range(0, len(text), _CHUNK):
                self.add(text[start : start + _CHUNK])
            return
        is_fresh = not self._begun and not self._moved_up
        if is_fresh and text[-1:] == "\n" and (line := text[:-1]).isprintable():
            self._keep(text)  # The usual case: one whole line.
            return self._read(line, False)
        whole, ended, rest = (self._begun.pop(thread := get_ident(), "") + text).rpartition("\n")
        if ended:
            whole = (whole + "\n").replace("\r\n", "\n")[:-1] if "\r\n" in text else whole
            lines = whole.split("\n")
            if "\r" in whole or "\x1b" in whole or "\b" in whole or self._moved_up:
                lines = [shown for line in lines if (shown := self._shown(line)) is not None]
                self._keep("".join(f"{line}\n" for line in lines))
            else:
                self._keep(whole + "\n")
                for line in lines:
                    self._read(line, False)
        if "\r" in rest:  # A bar may show this for long, so it is read now.
            if _DIGIT.search(text):
                self._redrawn(rest)
            rest = rest[max(0, rest.rstrip("\r").rfind("\r")) :]
        if rest:
            self._begun[thread] = rest[: 2 * MAX_LINE]

    def _redrawn(self, line: str) -> str:
        redraws = list(filter(None, _ESCAPE.sub("", line).split("\r")))
        for redraw in redraws:
            self._read(redraw, "\r" in line)
        return redraws[-1] if redraws else ""

    def _shown(self, line: str) -> str | None:
        """None for a bar under another, which is drawn by moving down and up again."""
        shown = self._redrawn(line)
        self._moved_up = bool(_CURSOR_UP.search(line)) or (self._moved_up and not line)
        return None if self._moved_up else shown

    def finish(self) -> None:
        begun, self._begun = self._begun, {}
        for line in begun.values():
            self.add(line + "\n")


class Streams:
    """It shadows the `write` of the standard streams, which stay the objects that they were.

    So the bytes, their buffering, `isatty()`, `input()` and a debugger are as under `python`.
    What a child process or compiled code writes to the file descriptors is not seen.

    `take` gets each piece of text with the function that reads it, and calls that, now or later.
    """

    def __init__(
        self,
        read: Callable[[str, bool], None],
        keep: Callable[[str], None],
        take: Callable[[Callable[[str], None], str], None],
    ) -> None:
        self._read, self._keep, self._take = read, keep, take
        self._lines: list[Lines] = []
        self._shadows = ExitStack()

    def follow(self) -> None:
        """A later call finds a stream that the script has opened anew on the same descriptor."""
        for stream in (sys.stdout, sys.stderr):
            if not isinstance(stream, io.TextIOWrapper) or "write" in vars(stream):
                continue
            with suppress(OSError, ValueError):  # It is closed, or it is no file.
                is_new = stream.fileno() in (1, 2) and "write" not in vars(stream.buffer)
                if is_new or len(self._lines) < 2:
                    self._shadow(stream)

    def _shadow(self, stream: Any) -> None:
        self._lines.append(lines := Lines(self._read, self._keep))
        write_text, flush_text, write_bytes = stream.write, stream.flush, stream.buffer.write
        take, add = self._take, lines.add
        decode = codecs.getincrementaldecoder(stream.encoding)("replace").decode

        # The threads for which the text stream is passing bytes down that were seen as text.
        passing: set[int] = set()

        def write(text: str, /) -> Any:
            passing.add(thread := get_ident())
            try:
                count = write_text(text)
            finally:
                passing.discard(thread)
            if thread not in speaking:
                take(add, text)
            return count

        def flush() -> None:
            passing.add(thread := get_ident())
            try:
                flush_text()
            finally:
                passing.discard(thread)

        def write_to_buffer(data: Any, /) -> Any:
            count = write_bytes(data)
            if get_ident() not in passing:
                written = memoryview(data).cast("B")[:count]
                for start in range(0, len(written), _CHUNK):
                    take(add, decode(bytes(written[start : start + _CHUNK])))
            return count

        vars(stream).update(write=write, flush=flush)
        vars(stream.buffer).update(write=write_to_buffer)
        for owner, name in ((stream, "write"), (stream, "flush"), (stream.buffer, "write")):
            self._shadows.callback(vars(owner).pop, name, None)

    def finish(self) -> None:
        """Takes the lines that have no end yet."""
        for lines in self._lines:
            lines.finish()

    def leave(self) -> None:
        self._shadows.close()
