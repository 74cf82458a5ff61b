"""Sharded tensors, written and read by `torch.distributed.checkpoint`.

It gets only the tensors. All else stays in the checkpoint's file, since that library would
pickle it, and would drop what differs by rank as a duplicate.
"""

from __future__ import annotations

import io
import pickle
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
import torch.distributed.tensor as dtensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystem, FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.tensor import DTensor, Replicate, Shard

from ..ranks import Ranks, store_of
from ..runs.checkpoints import Damaged, shards_of, torch_saving
from ..runs.durable import naming, sync_descriptor
from .tensors import is_placeholder, map_tensors, same_state

_METADATA = ".metadata"
_BLOCK = 2**20
_METADATA_CLASSES = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
}


def split_sharded(states: dict[str, Any], ties: Mapping[Any, Any]) -> tuple[Any, dict[str, Any]]:
    """`ties` leads from the keys of a tied weight to the keys that it is stored under."""
    sharded: dict[str, Any] = {}
    first_rank = cache(lambda mesh: int(mesh.mesh.min()))  # A mesh builds that tensor each time.

    def split(tensor: Any, at: tuple[Any, ...]) -> Any:
        if not isinstance(tensor, DTensor):
            return tensor
        placeholder, tensor = _placeholder_for(
            tensor, ties.get(at, at), first_rank(tensor.device_mesh)
        )
        sharded.setdefault(placeholder["key"], tensor)
        return placeholder

    return map_tensors(states, split), sharded


def _placeholder_for(
    tensor: DTensor, at: tuple[Any, ...], first_rank: int
) -> tuple[dict[str, Any], DTensor]:
    """What stands for `tensor` in the checkpoint's file, and what to store among the shards."""
    if any(placement.is_partial() for placement in tensor.placements):
        whole = [Replicate() if p.is_partial() else p for p in tensor.placements]
        tensor = tensor.redistribute(placements=whole)
    key = "/".join(str(part).replace("%", "%25").replace("/", "%2F") for part in at)
    # Ranks outside this mesh may hold another tensor of the same name, as pipeline stages do.
    if first_rank:
        key += f"@rank{first_rank}"
    dims = [getattr(placement, "dim", None) for placement in tensor.placements]
    placeholder = {"key": key, "shape": tensor.shape, "dtype": tensor.dtype, "dims": dims}
    return {"__packed__": "sharded", **placeholder}, tensor


def check_ranks(tensor: DTensor, name: str, ranks: Ranks) -> None:
    if not set(tensor.device_mesh.mesh.flatten().tolist()) <= set(_members(ranks.group)):
        raise ValueError(
            f"{name!r} is sharded over ranks that this ObserverList does not span, and all of "
            "them must save together. Pass distributed=True to the list."
        )


def _members(group: Any) -> list[int]:
    return [dist.get_rank()] if group is None else dist.get_process_group_ranks(group)


# They go with the user's group, and hold none.
_OWN_GROUPS: WeakKeyDictionary[Any, dict[Path, Ranks]] = WeakKeyDictionary()


def writing_ranks(ranks: Ranks, directory: Path, background: bool) -> Ranks:
    """In the background each Checkpointer has a group of its own, so that no messages cross."""
    if ranks.group is not None and not background:
        return ranks
    parent, members = ranks.group or dist.group.WORLD, _members(ranks.group)
    groups = _OWN_GROUPS.setdefault(parent, {})
    if directory not in groups:
        some = len(members) < dist.get_world_size()
        timeout = store_of(parent).timeout
        groups[directory] = Ranks(
            dist.new_group(members, timeout, "gloo", use_local_synchronization=some)
        )
    return groups[directory]


# Writing


class _SummingStream(io.RawIOBase):
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.checksum = file, 0

    def write(self, data: Any) -> int:
        self.checksum = zlib.crc32(data, self.checksum)
        return self._file.write(data)

    def tell(self) -> int:
        return self._file.tell()


class _SummingFiles(FileSystem):
    """Syncs each file, and takes its checksum on the way. That replaces the archives' own."""

    def __init__(self) -> None:
        self.checksums: dict[str, int] = {}

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        try:
            with Path(path).open("wb") as file, torch_saving(checksums=False):
                stream = _SummingStream(file)
                yield stream
                file.flush()
                sync_descriptor(file.fileno())
        except OSError as error:
            raise naming(path, error) from error
        self.checksums[Path(path).name.removesuffix(".tmp")] = stream.checksum


class _Writer(FileSystemWriter):
    def storage_meta(self) -> None:
        """It would hold the folder's path, which is wrong once the run is moved."""


@contextmanager
def _plain_errors() -> Iterator[None]:
    """`CheckpointException` is no `Exception`, and hides a full disk or a Ctrl-C."""
    try:
        yield
    except CheckpointException as error:
        rank = min(error.failures)
        cause = error.failures[rank][0]
        cause.add_note(f"This happened on rank {rank}, in a sharded checkpoint.")
        raise cause from None


def write_shards(path: Path, tensors: Mapping[str, Any], ranks: Ranks) -> dict[str, int]:
    """Every rank writes its part of the checkpoint at `path`. Gives each file's checksum."""
    writer = _Writer(shards_of(path), sync_files=False)
    writer.fs = files = _SummingFiles()
    planner = DefaultSavePlanner(flatten_state_dict=False)
    with _plain_errors():
        save(dict(tensors), storage_writer=writer, planner=planner, process_group=ranks.group)
    everyone = ranks.gather("the shards' checksums", files.checksums)
    return {name: checksum for checksums in everyone for name, checksum in checksums.items()}


# Reading


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}")
        return super().find_class(module, name)


class Shards:
    """The shards of the checkpoint at `path`. Each rank reads alone, and only what it needs."""

    def __init__(self, path: Path) -> None:
        source = shards_of(path) / _METADATA
        try:
            with source.open("rb") as file:
                self._metadata = _MetadataUnpickler(file).load()
            for key, item in self._metadata.state_dict_metadata.items():
                if not isinstance(item, TensorStorageMetadata):  # It would be unpickled.
                    raise pickle.UnpicklingError(f"{key} is not a tensor")
        except pickle.UnpicklingError as error:
            raise ValueError(
                f"{source} is not loaded, since that could run code: {error}. Move the "
                "checkpoint away to go on."
            ) from None
        self._reader = FileSystemReader(shards_of(path))
        self._reader.set_up_storage_reader(self._metadata, True)

    def _read_into(self, tensors: dict[str, Any]) -> None:
        # These are the steps of `dcp.load`, which in torch 2.6 cannot leave the other ranks out.
        planner = DefaultLoadPlanner(flatten_state_dict=False)
        planner.set_up_planner(tensors, self._metadata, True)
        self._reader.read_data(planner.create_local_plan(), planner).wait()

    def filled(self, state: Any, live: Mapping[tuple[Any, ...], Any], other: Any = None) -> Any:
        """`state` with tensors for its placeholders, laid out as the `live` ones at their keys.

        One without a live twin is laid out as it was saved, on the mesh of the `other` tensor.
        With neither, it is whole.
        """
        tensors: dict[str, Any] = {}

        def allocate(item: Any, at: tuple[Any, ...]) -> Any:
            if not is_placeholder(item):
                return item
            if item["key"] not in tensors:
                tensors[item["key"]] = _empty(item, _nearest(live, at), other)
            return tensors[item["key"]]

        state = map_tensors(state, allocate)
        self._read_into(tensors)
        return state

    def hold(self, tensors: Mapping[str, Any]) -> bool:
        """Whether this rank's parts of `tensors` are stored here. It reads one at a time."""
        for key, tensor in tensors.items():
            stored = torch.empty_like(tensor)
            self._read_into({key: stored})
            if not same_state(stored, tensor):
                return False
        return True


def _nearest(live: Mapping[tuple[Any, ...], Any], at: tuple[Any, ...]) -> Any:
    """The tensor at these keys or the longest start of them, as a parameter is for its moments."""
    return next((live[at[:n]] for n in range(len(at), -1, -1) if at[:n] in live), None)


def _empty(placeholder: Mapping[str, Any], twin: Any, other: Any) -> Any:
    shape, dtype, dims = placeholder["shape"], placeholder["dtype"], placeholder["dims"]
    if isinstance(twin, DTensor) and twin.shape == shape:
        return torch.empty_like(twin, dtype=dtype)
    like = other if twin is None else twin
    if not isinstance(like, DTensor):
        return torch.empty(shape, dtype=dtype)
    mesh = like.device_mesh
    dims = dims if len(dims) == mesh.ndim else [None] * mesh.ndim
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    return dtensor.empty(shape, dtype=dtype, device_mesh=mesh, placements=placements)


def distributed_like(state: Any, live: Mapping[tuple[Any, ...], Any]) -> Any:
    """For a checkpoint of a plain model: its whole tensors, sharded as the `live` ones are."""

    def distribute(tensor: Any, at: tuple[Any, ...]) -> Any:
        like = _nearest(live, at)
        if not isinstance(like, DTensor) or isinstance(tensor, DTensor):
            return tensor
        if like.shape != tensor.shape or not (tensor.ndim or at in live):
            return tensor
        return dtensor.distribute_tensor(tensor, like.device_mesh, like.placements)

    return map_tensors(state, distribute)


def verify_shards(path: Path, checksums: Mapping[str, int], ranks: Ranks) -> None:
    """Raises for this rank's share of the files: `Damaged`, unless one would run code."""
    for name in sorted(checksums)[ranks.rank :: ranks.size]:
        shard, found = shards_of(path) / Path(name).name, 0
        if not shard.is_file():
            raise Damaged(f"{path} is damaged: its shard {name} is missing")
        with shard.open("rb") as file:
            while block := file.read(_BLOCK):
                found = zlib.crc32(block, found)
        if found != checksums[name]:
            raise Damaged(f"{path} is damaged: the checksum of its shard {name} is wrong")
        if name == _METADATA:
            Shards(path)
