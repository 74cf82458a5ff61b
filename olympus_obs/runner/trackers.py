"""The numbers that a script gives to TensorBoard, W&B or MLflow. The tracker still gets them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import PurePath
from types import ModuleType
from typing import Any

from ..problems import is_ours
from .patching import after_import, wrapped
from .printed import SPLITS, snake_case
from .script_values import MAX_NAMES

_SUMMARY_WRITER = {
    "SummaryWriter.add_scalar": ("self", "tag", "scalar_value"),
    "SummaryWriter.add_scalars": ("self", "main_tag", "tag_scalar_dict"),
}
#: By module, the functions that log, each with its parameters up to the value. A tag precedes it.
_LOGGING: dict[str, Mapping[str, tuple[str, ...]]] = {
    "torch.utils.tensorboard.writer": _SUMMARY_WRITER,
    "tensorboardX.writer": _SUMMARY_WRITER,
    "wandb.sdk.wandb_run": {"Run.log": ("self", "data")},
    "mlflow": {"log_metric": ("key", "value"), "log_metrics": ("metrics",)},
}

Take = Callable[[dict[str, float]], None]


def follow_trackers(stack: ExitStack, take: Take) -> None:
    """Until `stack` is closed, `take` gets the numbers of each call by their tags."""
    first_splits: dict[str, str] = {}

    def take_apart(numbers: dict[str, float], split: str) -> None:
        """TensorBoard shows `loss` in `runs/train` and `loss` in `runs/val` as two curves."""
        for tag in numbers if len(first_splits) < MAX_NAMES else ():
            first_splits.setdefault(tag, split)
        shared = {tag for tag in numbers if split and first_splits.get(tag, split) != split}
        take({f"{split}/{tag}" if tag in shared else tag: n for tag, n in numbers.items()})

    def patch(functions: Mapping[str, tuple[str, ...]], module: ModuleType) -> None:
        for path, parameters in functions.items():
            *classes, name = path.split(".")
            with suppress(AttributeError):  # It is a file of the user's with such a name.
                owner = functools.reduce(getattr, classes, module)
                log = functools.partial(_log, take_apart, parameters)
                stack.enter_context(wrapped(owner, name, log))

    for module, functions in _LOGGING.items():
        stack.enter_context(after_import(module, functools.partial(patch, functions)))


def _log(
    take: Callable[[dict[str, float], str], None],
    names: tuple[str, ...],
    log: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    given = dict(zip(names, args, strict=False)) | kwargs
    if names[-1] not in given or is_ours(sys._getframe(2).f_code):  # It is a Logger's writer.
        return log(*args, **kwargs)
    value = _on_host(given[names[-1]])
    if names[-1] in kwargs:
        kwargs[names[-1]] = value
    else:
        args = (*args[: len(names) - 1], value, *args[len(names) :])
    tags = [str(given.get(name)) for name in names[:-1] if name != "self"]
    numbers = dict(_numbers(tags, value))
    result = log(*args, **kwargs)
    take(numbers, _split_of(given.get("self")))
    return result


def _split_of(writer: Any) -> str:
    """The one that a `SummaryWriter`'s folder is named for."""
    fields = getattr(writer, "__dict__", {})
    folder = PurePath(str(fields.get("log_dir") or fields.get("logdir") or ""))
    return next((word for word in snake_case(folder.name).split("_") if word in SPLITS), "")


def _is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def _on_host(value: Any) -> Any:
    """The tracker would wait for the device to read a number. This one copy serves it and us."""
    if type(value) is dict:
        moved = {key: _on_host(item) for key, item in value.items()}
        return value if all(moved[key] is value[key] for key in value) else moved
    is_remote = _is_tensor(value) and value.numel() == 1 and not value.is_cpu
    return value.detach().cpu() if is_remote else value


def _numbers(tags: list[str], value: Any) -> Iterator[tuple[str, float]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _numbers([*tags, str(key)], item)
        return
    if hasattr(type(value), "item") and all(size == 1 for size in getattr(value, "shape", [0])):
        value = value.item()
    if isinstance(value, int | float) and not isinstance(value, bool):
        with suppress(OverflowError):
            yield "/".join(tags), float(value)
