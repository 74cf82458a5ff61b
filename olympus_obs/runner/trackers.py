"""The numbers that a script gives to TensorBoard, W&B or MLflow. The tracker still gets them."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any

from ..problems import is_ours
from .patching import after_import, wrapped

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

    def patch(functions: Mapping[str, tuple[str, ...]], module: ModuleType) -> None:
        for path, parameters in functions.items():
            *classes, name = path.split(".")
            with suppress(AttributeError):  # It is a file of the user's with such a name.
                owner = functools.reduce(getattr, classes, module)
                stack.enter_context(wrapped(owner, name, functools.partial(_log, take, parameters)))

    for module, functions in _LOGGING.items():
        stack.enter_context(after_import(module, functools.partial(patch, functions)))


def _log(
    take: Take, names: tuple[str, ...], log: Callable[..., Any], /, *args: Any, **kwargs: Any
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
    take(numbers)
    return result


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
