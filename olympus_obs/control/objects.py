"""What a user hands to a Checkpointer: taking its state, and putting it back."""

from __future__ import annotations

import copy
import io
import zlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.utils.data import DataLoader

from ..data.randomness import Generator, set_state, state_of, untouched_random
from ..hooks.batch import arrays_in
from ..packing import pack, unpack
from ..ranks import Ranks

_SHARDED = {"DTensor", "ShardedTensor", "FullyShardedDataParallel", "ZeroRedundancyOptimizer"}


def _unwrapped(thing: Any) -> Any:
    """Without DDP and torch.compile around it, so that a plain model can load the checkpoint."""
    if isinstance(thing, DistributedDataParallel | DataParallel):
        return _unwrapped(thing.module)
    inner = thing._modules.get("_orig_mod") if isinstance(thing, nn.Module) else None
    return thing if inner is None else _unwrapped(inner)


def _refuse_sharded(name: str, parts: Any) -> None:
    if found := _SHARDED & {type(part).__name__ for part in parts}:
        raise TypeError(
            f"Checkpointer cannot save {name!r}, which is sharded ({min(found)}). Use "
            "torch.distributed.checkpoint, and give it the ObserverList as one more object."
        )


def _as_bytes(state: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def gathered_by_first(state: Any, ranks: Ranks) -> list[Any]:
    """Every rank's `state` on rank 0, and its own on the others."""
    if ranks.size == 1:
        return [state]
    # Plain pickling, as collectives do it, fails for some of torch's types.
    others = ranks.gather("gathering a checkpoint", _as_bytes(state) if ranks.rank else b"")[1:]
    loaded = (torch.load(io.BytesIO(data), "cpu", weights_only=True) for data in others)
    return [state] if ranks.rank else [state, *loaded]


class Objects:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        if not isinstance(objects, Mapping):
            raise TypeError("Checkpointer needs its objects by name, as in {'model': model}.")
        self._objects = {name: _unwrapped(thing) for name, thing in objects.items()}
        for name, thing in self._objects.items():
            stateful = hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")
            if not stateful and not isinstance(thing, Generator):
                raise TypeError(
                    f"Checkpointer cannot save {name!r}, a {type(thing).__name__}. It needs "
                    "state_dict() and load_state_dict(), or to be a random generator."
                )
            inner = [*thing.modules(), *thing.parameters()] if isinstance(thing, nn.Module) else []
            _refuse_sharded(name, [thing, *inner])
        self.generators = [t for t in self._objects.values() if isinstance(t, Generator)]

    def states(self, copy: bool) -> dict[str, Any]:
        """With `copy`, in host memory of their own."""
        states = {}
        for name, thing in self._objects.items():
            state = state_of(thing) if isinstance(thing, Generator) else thing.state_dict()
            _refuse_sharded(name, arrays_in(state))
            states[name] = pack(state, f"The state of {name!r}", copy=copy, host=copy)
        return states

    def unlike_first_rank(self, states: Mapping[str, Any], ranks: Ranks) -> dict[str, Any]:
        """What is this rank's own. Parameters and optimizers are the same on all."""
        parts = {}
        for name, thing in self._objects.items():
            if isinstance(thing, nn.Module):
                buffers = (key for key, _ in thing.named_buffers() if key in states[name])
                parts[name] = {key: states[name][key] for key in buffers}
            elif not isinstance(thing, torch.optim.Optimizer):
                parts[name] = states[name]
        parts = pack(parts, "The objects", copy=False, host=True)
        own = {name: zlib.crc32(_as_bytes(part)) for name, part in parts.items()}
        first = ranks.gather("comparing objects", own)[0]
        return {name: parts[name] for name in own if own[name] != first.get(name)}

    def with_own(self, states: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
        """Rank 0's `states`, with what `unlike_first_rank` gave another rank put in."""
        joined = {**states, **own}
        for name in own:
            if isinstance(self._objects.get(name), nn.Module):
                joined[name] = copy.copy(states[name])
                joined[name].update(own[name])
        return joined

    def check_fit(self, states: Mapping[str, Any], source: object) -> None:
        """Raises for the usual misfits, before anything is half loaded."""
        for name, thing in self._objects.items():
            if name not in states:
                problem: str | None = f"it holds only {', '.join(map(repr, states)) or 'nothing'}"
            elif isinstance(thing, nn.Module):
                problem = _module_misfit(thing.state_dict(), states[name])
            elif isinstance(thing, torch.optim.Optimizer):
                problem = _optimizer_misfit(thing.param_groups, states[name])
            else:
                continue
            if problem:
                raise ValueError(
                    f"{source} does not fit {name!r}: {problem}. Nothing was changed. Build what "
                    "was saved, use another folder, or pass resume=False."
                )

    def load(self, states: Mapping[str, Any], source: object, but: Collection[Any] = ()) -> None:
        for name, thing in self._objects.items():
            state = unpack(states[name], copy=False)
            try:
                if isinstance(thing, Generator):
                    set_state(thing, state)
                elif not any(thing is other for other in but):
                    thing.load_state_dict(state)
                    if isinstance(thing, DataLoader):
                        # This makes its iterator, with a draw that an unbroken run would not have.
                        with untouched_random(self.generators):
                            thing.state_dict()  # type: ignore[attr-defined]
            except Exception as error:
                error.add_note(f"{source} does not fit {name!r}. The file is left as it is.")
                raise

    def loaders_in_use(self) -> list[str]:
        loaders = {n: t for n, t in self._objects.items() if isinstance(t, DataLoader)}
        return [
            name for name, loader in loaders.items() if vars(loader).get("_iterator") is not None
        ]

    def unused_among(self, states: Mapping[str, Any]) -> list[str]:
        return [name for name in states if name not in self._objects]


def _module_misfit(own: Mapping[str, Any], saved: Mapping[str, Any]) -> str | None:
    for key in (*own, *saved):
        if key not in own or key not in saved:
            return f"only the {'model' if key in own else 'file'} has {key}"
    for key, tensor in own.items():
        # Lazy modules and quantization's buffers take the shape that they are given.
        sized = torch.is_tensor(tensor) and not nn.parameter.is_lazy(tensor) and tensor.numel() > 1
        if sized and tensor.shape != saved[key].shape:
            return f"{key} is {tuple(saved[key].shape)} in the file, and {tuple(tensor.shape)} here"
    return None


def _optimizer_misfit(groups: list[dict[str, Any]], saved: Mapping[str, Any]) -> str | None:
    own, other = ([len(g["params"]) for g in each] for each in (groups, saved["param_groups"]))
    return None if own == other else f"its groups have {other} parameters there, and {own} here"
