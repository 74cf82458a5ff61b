"""What a user hands to a Checkpointer: taking its state, and putting it back."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from ..data.randomness import Generator, NamedGenerators, set_state, state_of, untouched_random
from ..masking import is_masked, secrets_in, with_secrets_of, without_secrets
from ..observers.host import Host
from ..packing import pack, unpack
from ..ranks import Ranks
from .tensors import is_placeholder, is_sharded, map_tensors, shape_of
from .weights import checksum_of, parameters_of, plain_name, with_names_of, with_plain_names

_UNSUPPORTED = {"ShardedTensor", "FullyShardedDataParallel", "ZeroRedundancyOptimizer"}
_ACCELERATED = {"AcceleratedOptimizer": "optimizer", "AcceleratedScheduler": "scheduler"}


def _unwrapped(thing: Any) -> Any:
    """Without DDP and torch.compile around it, so that a plain model can load the checkpoint."""
    if isinstance(thing, DistributedDataParallel | DataParallel):
        return _unwrapped(thing.module)
    inner = thing._modules.get("_orig_mod") if isinstance(thing, nn.Module) else None
    return thing if inner is None else _unwrapped(inner)


def without_accelerate(thing: Any) -> Any:
    """The optimizer or scheduler inside Accelerate's wrapper; anything else as it is."""
    inner = _ACCELERATED.get(type(thing).__name__)
    return thing if inner is None else getattr(thing, inner)


def optimizer_moved_by(thing: Any) -> Optimizer | None:
    """If `thing` is a scheduler. It need not derive from torch's, as those of timm do not."""
    scheduler = without_accelerate(thing)
    if isinstance(scheduler, Optimizer | nn.Module) or not hasattr(scheduler, "step"):
        return None
    optimizer = without_accelerate(getattr(scheduler, "optimizer", None))
    return optimizer if isinstance(optimizer, Optimizer) else None


def _is_stateful(thing: Any) -> bool:
    return hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")


def _own_state(thing: Any) -> Any:
    return thing.state_dict() if _is_stateful(thing) else thing


def _refuse_unsupported(name: str, parts: Iterable[Any]) -> None:
    if found := _UNSUPPORTED & {type(part).__name__ for part in parts}:
        raise TypeError(
            f"Checkpointer cannot save {name!r}, which uses {min(found)}. Shard it with "
            "fully_shard(); or use torch.distributed.checkpoint, and give it the ObserverList "
            "as one more object."
        )


def tensors_in(state: Any) -> dict[tuple[Any, ...], Any]:
    """Its tensors and placeholders, by the keys that lead to them."""
    found: dict[tuple[Any, ...], Any] = {}
    map_tensors(state, lambda tensor, at: found.setdefault(at, tensor))
    return found


class Objects:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        if not isinstance(objects, Mapping):
            raise TypeError("Checkpointer needs its objects by name, as in {'model': model}.")
        self.given = list(objects.values())
        self.by_name = {name: _unwrapped(thing) for name, thing in objects.items()}
        for name, thing in self.by_name.items():
            if not _is_stateful(thing) and not isinstance(thing, Generator | dict | list):
                raise TypeError(
                    f"Checkpointer cannot save {name!r}, a {type(thing).__name__}. It needs "
                    "state_dict() and load_state_dict(), or to be a dict, a list or a random "
                    "generator. Keep a single value in a dict."
                )
            inner = [*thing.modules(), *thing.parameters()] if isinstance(thing, nn.Module) else []
            _refuse_unsupported(name, [thing, *inner])
        self.modules: dict[str, nn.Module] = self._of_type(nn.Module)
        self.optimizers: dict[str, Optimizer] = self._of_type(Optimizer)
        #: Those that the loop and the objects hold, found when a run starts.
        self.held_generators = NamedGenerators()
        self.schedulers = list(self._of_type(LRScheduler))
        self.generators: list[Generator] = list(self._of_type(Generator).values())
        #: Those that the script has given the objects, and will give them again.
        self._secrets: set[str] = set()

    def _of_type(self, kind: Any) -> dict[str, Any]:
        return {
            name: thing
            for name, thing in self.by_name.items()
            if isinstance(without_accelerate(thing), kind)
        }

    def parameters(self) -> dict[tuple[str, str], nn.Parameter]:
        """Those of all modules, by the object's name and the parameter's key."""
        modules = self.modules.items()
        return {(name, k): p for name, module in modules for k, p in parameters_of(module).items()}

    def weights(self) -> list[Any]:
        """The parameters of all modules and optimizers, but for those that have no values yet."""
        updated = (p for optimizer in self.optimizers.values() for p in updated_by(optimizer))
        return [p for p in (*self.parameters().values(), *updated) if not nn.parameter.is_lazy(p)]

    def sharded_parameters(self) -> list[tuple[str, Any]]:
        modules = self.modules.items()
        return [(n, p) for n, module in modules for p in module.parameters() if is_sharded(p)]

    def any_sharded(self) -> bool:
        """After a forward pass, FSDP2 may have whole parameters in the place of its shards."""
        kinds = {type(part) for module in self.modules.values() for part in module.modules()}
        by_fsdp = any(base.__name__ == "FSDPModule" for kind in kinds for base in kind.__mro__)
        return by_fsdp or bool(self.sharded_parameters())

    def check_ranks(self, ranks: Ranks) -> None:
        for name, parameter in {
            p.device_mesh: (n, p) for n, p in self.sharded_parameters()
        }.values():
            from .shards import check_ranks

            check_ranks(parameter, name, ranks)

    # Taking state

    def state(self, name: str) -> Any:
        """As a file holds it, but sharing its tensors with the object."""
        thing = self.by_name[name]
        state = state_of(thing) if isinstance(thing, Generator) else _own_state(thing)
        state = with_plain_names(state) if name in self.modules else state
        state = pack(state, f"The state of {name!r}", copy=False)
        _refuse_unsupported(name, tensors_in(state).values())
        return without_secrets(state, self._secrets)

    def states(self) -> dict[str, Any]:
        return {name: self.state(name) for name in self.by_name}

    def devices(self, states: Mapping[str, Any]) -> dict[str, dict[Any, str]]:
        """The device of each tensor that is not on the CPU, nor in a module or an optimizer."""
        return {
            name: {at: str(t.device) for at, t in tensors_in(states[name]).items() if not t.is_cpu}
            for name in states
            if name not in self.modules | self.optimizers
        }

    def _ready(self) -> Iterator[str]:
        """Lazy modules and what may be a loader are not asked for their state before the loop."""
        for name, thing in self.by_name.items():
            if isinstance(thing, nn.Module):
                if not any(map(nn.parameter.is_lazy, (*thing.parameters(), *thing.buffers()))):
                    yield name
            elif not (isinstance(thing, Iterable) and _is_stateful(thing)):
                yield name

    def note_secrets(self) -> None:
        """Before any checkpoint is loaded."""
        for name in self._ready():
            with suppress(Exception):  # The save reports it.
                self._secrets |= secrets_in(_own_state(self.by_name[name]))

    def unsavable(self) -> list[str]:
        """Why a save would fail."""
        return [reason for name in self._ready() for reason in why_unsavable(self.state, name)]

    def without_sharded(self, states: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """`states` with placeholders, and the sharded tensors by the keys that those name."""
        if not any(map(is_sharded, tensors_in(states).values())):
            return states, {}
        from .shards import split_sharded

        first: dict[int, tuple[str, str]] = {}
        ties = {key: first.setdefault(id(p), key) for key, p in self.parameters().items()}
        return split_sharded(states, ties)

    def own_parts(self, states: Mapping[str, Any]) -> dict[str, Any]:
        """What may differ by rank. Replicated parameters and their optimizers do not."""
        parts = {}
        for name, state in states.items():
            if _has_placeholders(state) or name not in self.modules | self.optimizers:
                parts[name] = state
            elif name in self.modules:
                buffers = (plain_name(key) for key, _ in self.modules[name].named_buffers())
                parts[name] = {key: state[key] for key in buffers if key in state}
        return parts

    # Putting it back

    def saved_states(self, contents: Mapping[str, Any], rank: int) -> dict[str, Any]:
        """A checkpoint's states, with those that `rank` had of its own put in."""
        states = dict(contents["objects"])
        own = contents["ranks"][rank]["objects"] if rank < len(contents["ranks"]) else {}
        for name, part in own.items():
            if name in self.modules and not _has_placeholders(part):
                states[name] = copy.copy(states[name])
                states[name].update(part)
            else:
                states[name] = part
        return {n: with_plain_names(s) if n in self.modules else s for n, s in states.items()}

    def misfit(self, name: str, states: Mapping[str, Any], left_out: Collection[str]) -> str | None:
        """Why the saved state does not fit, for the usual reasons. Optimizers are not looked at."""
        thing = self.by_name[name]
        if name not in states:
            return f"it holds only {', '.join(map(repr, states)) or 'nothing'}"
        if isinstance(thing, nn.Module):
            return _module_misfit(with_plain_names(thing.state_dict()), states[name], left_out)
        if isinstance(thing, dict | list) and not _is_stateful(thing):
            kind = dict if isinstance(thing, dict) else list
            return None if isinstance(states[name], kind) else f"it is no {kind.__name__} there"
        return None

    def left_out_values(self, name: str, checksums: Mapping[str, int], source: Path) -> Any:
        """The live parameters that a checkpoint left out, once they are known to be the same."""
        if not checksums:
            return {}
        if name not in self.modules:
            raise ValueError(
                f"{source} was saved with trainable_only, so the rest of {name!r} must come from "
                "the model. Build it as training began, and pass it in objects."
            )
        live = with_plain_names(self.modules[name].state_dict())
        for key, checksum in checksums.items():
            if key not in live or nn.parameter.is_lazy(live[key]):
                raise ValueError(f"{source} does not fit {name!r}: only the file has {key}.")
            if checksum_of(live[key]) != checksum:
                raise ValueError(
                    f"{source} was saved with trainable_only, and left out {key} of {name!r}, "
                    "which has other values here: it was built otherwise, or has been trained "
                    "since. Nothing was changed. Build the model afresh, from the same pretrained "
                    "weights, or with the same seed, as when training began."
                )
        return {key: live[key] for key in checksums}

    def load(
        self,
        states: Mapping[str, Any],
        source: Path,
        but: Collection[Any] = (),
        devices: Mapping[str, Mapping[Any, str]] | None = None,
    ) -> None:
        """Loads the objects that `states` has, `but` for some. Generators are always loaded."""
        for name, thing in self.by_name.items():
            if name not in states:
                continue
            try:
                if isinstance(thing, Generator):
                    set_state(thing, unpack(states[name], copy=False))
                elif not any(thing is other for other in but):
                    state = self._laid_out_for(thing, states[name], source)
                    if name not in self.modules | self.optimizers:  # Those place their own.
                        state = self._placed(thing, state, (devices or {}).get(name, {}))
                    self._load(thing, unpack(state, copy=False))
            except Exception as error:
                error.add_note(f"{source} does not fit {name!r}. The file is left as it is.")
                raise

    @contextmanager
    def loaded_for_now(
        self, contents: Mapping[str, Any], source: Path, rank: int
    ) -> Iterator[None]:
        """Inside, all that an evaluation may use has the checkpoint's state."""
        others = Optimizer, LRScheduler, DataLoader, Generator
        names = [
            n for n, t in self.by_name.items() if not isinstance(without_accelerate(t), others)
        ]
        present, saved = {n: self.state(n) for n in names}, self.saved_states(contents, rank)
        devices = self.devices(present)
        present = map_tensors(
            present, lambda t, _: t.clone() if is_sharded(t) else t.to("cpu", copy=True)
        )
        try:
            self.load({n: saved[n] for n in names}, source, devices=contents.get("devices"))
            yield
        finally:
            self.load(present, source, devices=devices)

    def _placed(self, thing: Any, state: Any, devices: Mapping[Any, str]) -> Any:
        """`state` with each tensor on its saved device, or where the object has that tensor now."""
        live: dict[Any, Any] = {}
        if tensors_in(state) and not isinstance(thing, DataLoader):
            with suppress(Exception):  # It may have no state until it is first used.
                live = tensors_in(_own_state(thing))
        in_use = {p.device: None for p in self.parameters().values()}

        def place(tensor: Any, at: tuple[Any, ...]) -> Any:
            if is_sharded(tensor):
                return tensor
            if at in live and not live[at].is_cpu:
                return tensor.to(live[at].device)
            return tensor.to(_device_for(devices[at], in_use)) if at in devices else tensor

        return map_tensors(state, place)

    def load_gradients(self, contents: Mapping[str, Any], rank: int) -> None:
        """Those that no step had used yet."""
        own = contents["ranks"][rank] if rank < len(contents["ranks"]) else {}
        for name, gradients in (contents.get("gradients", {}) | own.get("gradients", {})).items():
            parameters = updated_by(self.optimizers[name]) if name in self.optimizers else []
            for index, parameter in enumerate(parameters):
                if index in gradients and not is_sharded(parameter):
                    parameter.grad = unpack(gradients[index]).to(parameter)

    def _load(self, thing: Any, state: Any) -> None:
        if is_masked(state):
            state = with_secrets_of(with_plain_names(_own_state(thing)), state)
        if isinstance(thing, nn.Module):
            live = thing.state_dict()
            state = with_names_of(live, state)
            # A checked file lacks only what trainable_only left out.
            state.update({key: value for key, value in live.items() if key not in state})
            thing.load_state_dict(state)
        elif isinstance(thing, Optimizer):
            with _only_first_groups(thing, len(state["param_groups"])):
                thing.load_state_dict(state)
        elif not _is_stateful(thing):
            refill(thing, state)
        else:
            thing.load_state_dict(state)
            if isinstance(thing, DataLoader):
                # This makes its iterator, with a draw that an unbroken run would not have.
                with untouched_random(self.generators):
                    thing.state_dict()  # type: ignore[attr-defined]

    def _laid_out_for(self, thing: Any, state: Any, source: Path) -> Any:
        """`state` with its tensors sharded, or not, as those of `thing` are."""
        sharded_here = [parameter for _, parameter in self.sharded_parameters()]
        sharded_there = _has_placeholders(state)
        if not sharded_there and not (sharded_here and tensors_in(state)):
            return state
        from .shards import Shards, distributed_like

        live: dict[tuple[Any, ...], Any]
        if isinstance(thing, Optimizer):  # A fresh one has no state to go by, only parameters.
            saved = (index for group in state["param_groups"] for index in group["params"])
            live = {
                ("state", i): p.detach() for i, p in zip(saved, updated_by(thing), strict=False)
            }
        elif isinstance(thing, nn.Module):
            live = tensors_in(with_plain_names(thing.state_dict()))
        else:
            live = tensors_in(_own_state(thing))
        if not sharded_there:
            return distributed_like(state, live)
        return Shards(source).filled(state, live, next(iter(sharded_here), None))

    def loaders_in_use(self) -> list[str]:
        loaders = self._of_type(DataLoader).items()
        return [name for name, loader in loaders if vars(loader).get("_iterator") is not None]

    def unused_among(self, states: Mapping[str, Any]) -> list[str]:
        return [name for name in states if name not in self.by_name]


def saved_by(observers: Host) -> dict[int, Any]:
    """By `id`, the objects of all the list's checkpointers, and what they may well include."""
    objects: list[Any] = []
    observers.broadcast_event("list_saved_objects", observers.task, objects)
    return {id(each): each for thing in objects for each in _covered_by(thing)}


def _covered_by(thing: Any, depth: int = 3) -> Iterator[Any]:
    """`thing`, and what its state may well include."""
    yield thing
    inner: Iterable[Any] = getattr(thing, "__dict__", {}).values()
    if isinstance(thing, nn.Module):
        yield from (*thing.modules(), *thing.parameters())
        return
    if isinstance(thing, Optimizer):  # It saves an optimizer that it wraps, but no parameters.
        inner = [each for each in inner if isinstance(each, Optimizer)]
    elif isinstance(thing, LRScheduler):
        return
    elif isinstance(thing, dict | list | tuple):
        inner = thing.values() if isinstance(thing, dict) else thing
    elif depth < 3 and not hasattr(thing, "state_dict"):
        return
    for each in inner if depth else ():
        yield from _covered_by(each, depth - 1)


def updated_by(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _device_for(saved: str, in_use: Collection[torch.device]) -> torch.device:
    """Another rank, or the same one in another job, has its models on another device."""
    device = torch.device(saved)
    if alike := [each for each in in_use if each.type == device.type]:
        return device if device in alike else alike[0]
    exists = getattr(torch.accelerator.current_accelerator(), "type", None) == device.type
    exists = exists and (device.index or 0) < torch.accelerator.device_count()
    return device if exists else torch.device("cpu")


def why_unsavable(take_state: Any, *args: Any) -> list[str]:
    """Any other error is left to the first save, by when the object may be ready."""
    try:
        take_state(*args)
    except Exception as error:
        if isinstance(error, TypeError) and "weights_only" in str(error):
            return [str(error)]
    return []


def _has_placeholders(state: Any) -> bool:
    return any(map(is_placeholder, tensors_in(state).values()))


@contextmanager
def _only_first_groups(optimizer: Optimizer, count: int) -> Iterator[None]:
    """Groups that the loop added after a checkpoint stay as they are while that is loaded."""
    later = optimizer.param_groups[count:]
    kept = {p: optimizer.state[p] for g in later for p in g["params"] if p in optimizer.state}
    del optimizer.param_groups[count:]
    try:
        yield
    finally:
        optimizer.param_groups.extend(later)
        for parameter, state in kept.items():
            optimizer.state[parameter] = state


def _module_misfit(own: Mapping[str, Any], saved: Any, left_out: Collection[str]) -> str | None:
    if not isinstance(saved, Mapping):
        return "it is no module there"
    for key in (*own, *saved, *left_out):
        if key not in own or (key not in saved and key not in left_out):
            return f"only the {'model' if key in own else 'file'} has {key}"
    for key, tensor in own.items():
        # Lazy modules and quantization's buffers take the shape that they are given.
        sized = isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor)
        if sized and tensor.numel() > 1 and key in saved and tensor.shape != shape_of(saved[key]):
            return f"{key} is {shape_of(saved[key])} in the file, and {tuple(tensor.shape)} here"
    return None


def refill(live: Any, saved: Any, seen: set[int] | None = None) -> Any:
    """`live` with the contents of `saved`; or `saved`, where `live` cannot hold them.

    Inner dicts and lists are kept too, and so are tensors that an optimizer may be training.
    """
    seen = set() if seen is None else seen
    if id(live) in seen:  # One object stood under two keys, whose values have parted since.
        return saved
    if isinstance(live, dict) and isinstance(saved, dict):
        seen.add(id(live))
        old = live if isinstance(live, defaultdict) and live.default_factory else None
        items = {
            key: refill(live.get(key) if old is None else old[key], item, seen)
            for key, item in saved.items()
        }
        live.clear()
        for key, item in items.items():
            live[key] = item
        return live
    if isinstance(live, list) and isinstance(saved, list):
        seen.add(id(live))
        kept = [refill(old, item, seen) for old, item in zip(live, saved, strict=False)]
        live[:] = kept + saved[len(kept) :]
        return live
    is_trained = isinstance(live, Tensor) and live.requires_grad and live.is_leaf
    if is_trained and isinstance(saved, Tensor) and live.shape == saved.shape:
        with torch.no_grad():
            return live.copy_(saved)
    return saved
