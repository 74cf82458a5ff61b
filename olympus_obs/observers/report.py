"""A list's values as a report."""

from __future__ import annotations

from ..hooks.host import Host
from ..runs.tables import values_table


def text_report(observers: Host) -> str:
    return values_table(observers.value())


def html_report(observers: Host) -> str:
    return values_table(observers.value(), "html")
