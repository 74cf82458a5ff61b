"""`trainable_only`: leaving out the parameters that the script can build again."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

from torch import nn

from .tensors import bytes_of, is_dense, is_sharded
from .weights import parameters_of, weights_of


def checksum_of(tensor: Any) -> int:
    """The same however it is sharded. Ranks put a sharded tensor together, so all must call."""
    whole = tensor.full_tensor() if is_sharded(tensor) else tensor
    kind = zlib.crc32(f"{whole.dtype} {tuple(whole.shape)}".encode())
    return zlib.crc32(bytes_of(whole).numpy().data, kind)


def _checksums(parameters: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, int]:
    """A parameter that is tied to another is read once."""
    keys = {id(p): key for key, p in parameters.items() if is_dense(state.get(key))}
    found = {identity: checksum_of(state[key]) for identity, key in keys.items()}
    return {key: found[id(p)] for key, p in parameters.items() if id(p) in found and key in state}


class FrozenWeights:
    """It compares checksums, since a tensor's version counter misses `p.data.mul_()`."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._at_start: dict[str, dict[str, int]] = {}

    def note_start(self) -> None:
        """Before a checkpoint is loaded, since the next process starts from the same values."""
        modules = self._modules.items()
        self._at_start = {n: _checksums(parameters_of(m), weights_of(m)) for n, m in modules}

    def leave_out(self, states: Mapping[str, Any]) -> dict[str, dict[str, int]]:
        """Deletes from `states` what is frozen and unchanged, and gives its checksums."""
        left_out = {}
        for name, at_start in self._at_start.items():
            parameters = parameters_of(self._modules[name]).items()
            frozen = _checksums({k: p for k, p in parameters if not p.requires_grad}, states[name])
            left_out[name] = {key: crc for key, crc in frozen.items() if at_start.get(key) == crc}
            for key in left_out[name]:
                del states[name][key]
        return left_out
