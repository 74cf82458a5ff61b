"""State as `torch.load(weights_only=True)` accepts it, and back again."""

from __future__ import annotations

from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_TAG = "__packed__"


def pack(value: Any, where: str, *, copy: bool = True, host: bool = False) -> Any:
    """`value` in tensors and plain types. `where` names it in an error.

    With `copy=False`, tensors are shared with `value`. With `host`, all are on the CPU, and
    `unpack` puts them back on the accelerator.
    """
    if type(value) in _PLAIN:
        return value
    if isinstance(value, torch.Tensor):
        return _on_host(value, copy) if host else value.detach().to(value.device, copy=copy)
    if isinstance(value, np.generic):
        return pack(value.item(), where)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {_TAG: "array", "value": torch.from_numpy(value.copy())}
    if isinstance(value, Mapping):
        packed = _like(value)
        for key, item in value.items():
            packed[pack(key, where)] = pack(item, f"{where}[{key!r}]", copy=copy, host=host)
        return packed
    if isinstance(value, list | tuple | set | deque):
        where += "[...]"
        items = [v if type(v) in _PLAIN else pack(v, where, copy=copy, host=host) for v in value]
        if isinstance(value, deque):
            return {_TAG: "deque", "value": items, "maxlen": value.maxlen}
        return next(kind for kind in (list, tuple, set) if isinstance(value, kind))(items)
    raise TypeError(
        f"{where} is a {type(value).__name__}, which torch.load(weights_only=True) would refuse. "
        "Keep only tensors, arrays, numbers, text and containers of them in saved state."
    )


def _on_host(tensor: torch.Tensor, copy: bool) -> Any:
    device, host = tensor.device, tensor.detach().to("cpu", copy=copy)
    if device.type == "cpu":
        return host
    # A rank may have another device after a resume, so the current one is not named.
    is_current = device.index == torch.accelerator.current_device_index()
    index = None if is_current else device.index
    return {_TAG: "on device", "value": host, "type": device.type, "index": index}


def _back_on_device(packed: Mapping[str, Any]) -> Any:
    """On a machine without that device, the tensor stays on the CPU."""
    here = (packed["index"] or 0) < torch.accelerator.device_count()
    if here and getattr(torch.accelerator.current_accelerator(), "type", "") == packed["type"]:
        return packed["value"].to(torch.device(packed["type"], packed["index"]))
    return packed["value"].clone()


def unpack(value: Any, *, copy: bool = True) -> Any:
    """Undoes `pack`. Named tuples come back as tuples, and most mappings as dicts."""
    if isinstance(value, torch.Tensor):
        return value.clone() if copy else value
    if isinstance(value, Mapping):
        if value.get(_TAG) == "array":
            return value["value"].cpu().numpy().copy()
        if value.get(_TAG) == "on device":
            return _back_on_device(value)
        if value.get(_TAG) == "deque":
            return deque(unpack(value["value"], copy=copy), value["maxlen"])
        unpacked = _like(value)
        for key, item in value.items():
            unpacked[key] = unpack(item, copy=copy)
        return unpacked
    if type(value) in (list, tuple, set):
        return type(value)(unpack(item, copy=copy) for item in value)
    return value


def plain(value: Any) -> Any:
    """`value` with tensors and arrays turned into numbers and lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def _like(mapping: Mapping[Any, Any]) -> dict[Any, Any]:
    if isinstance(mapping, Counter):
        return Counter()
    if not isinstance(mapping, OrderedDict):
        return {}
    empty: OrderedDict[Any, Any] = OrderedDict()
    vars(empty).update(vars(mapping))  # A module's state dict keeps its versions in an attribute.
    return empty
