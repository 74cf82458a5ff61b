"""One object of a checkpoint, as a file that loads without this library."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..packing import unpack
from ..problems import require
from ..ranks import Ranks
from ..runs.checkpoints import Damaged, torch_saving
from ..runs.durable import replacing
from .objects import Objects
from .start import read_whole
from .tensors import is_sharded
from .weights import with_plain_names


def export(source: Path, name: str, objects: Objects, target: Path, writes: bool) -> None:
    """Ranks communicate only to put together sharded parameters that `source` left out."""
    try:
        contents = read_whole(source, Ranks(False)) if writes else _peek(source)
    except Damaged as error:
        raise ValueError(f"{error}. Nothing was exported.") from None
    if name not in contents["objects"]:
        raise ValueError(
            f"{source} has no object {name!r} to export. Pass one of these as name=: "
            f"{', '.join(map(repr, contents['objects'])) or 'it has none'}."
        )
    frozen = objects.left_out_values(name, contents.get("left_out", {}).get(name, {}), source)
    whole = {}
    for key, tensor in frozen.items():
        gathered = tensor.full_tensor() if is_sharded(tensor) else tensor
        if writes:
            whole[key] = gathered.cpu()
    if not writes:
        return
    state = contents["objects"][name]
    if contents.get("shards"):
        from .shards import Shards

        state = Shards(source).filled(state, {})
    state = with_plain_names(unpack(state, copy=False))
    if whole:
        state.update(whole)
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.suffix == ".safetensors":
        data = _as_safetensors(state, name)
        with replacing(target) as file:
            file.write(data)
    else:
        with replacing(target) as file, torch_saving(checksums=True):
            torch.save(state, file)


def _peek(source: Path) -> Any:
    return torch.load(source, "cpu", weights_only=True, mmap=True)


def _as_safetensors(state: Any, name: str) -> bytes:
    """That format has no ties, so a tied weight is stored under each of its keys."""
    items = state.items() if isinstance(state, Mapping) else [(name, None)]
    if others := [key for key, value in items if not isinstance(value, torch.Tensor)]:
        raise TypeError(
            f"A .safetensors file holds only tensors, but {others[0]!r} in {name!r} is none. "
            "Export it to a .pt file."
        )
    tensors, storages = {}, set()
    for key, tensor in state.items():
        storage = tensor.untyped_storage().data_ptr()
        tensors[key] = (tensor.clone() if storage in storages else tensor).contiguous()
        storages.add(storage)
    data: bytes = require("safetensors.torch", "safetensors").save(tensors, {"format": "pt"})
    return data
