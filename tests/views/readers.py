"""The command's output, read back by parsers that share nothing with it."""

import csv
import io
import json
import re
from html.parser import HTMLParser

import pytest


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def records(text, delimiter=","):
    return list(csv.DictReader(io.StringIO(text), delimiter=delimiter, strict=True))


def cells(text):
    """The lines of a plain table, split where two spaces part them."""
    return [re.split(r"\s{2,}", line.strip()) for line in text.splitlines()]


def without_colors(text):
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements = []
        self.tables = []
        self.texts = []
        self._in_cell = False
        self.feed(html)

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        if tag == "table":
            self.tables.append([])
        elif tag == "tr":
            self.tables[-1].append([])
        elif tag in ("td", "th"):
            self.tables[-1][-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, data):
        self.texts.append(data.strip())
        if self._in_cell:
            self.tables[-1][-1][-1] += data.strip()
