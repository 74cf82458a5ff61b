"""Building a list from a configuration."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

L = TypeVar("L")


def build_list(cls: type[L], config: Mapping[str, Any], objects: Mapping[str, Any]) -> L:
    raise NotImplementedError
