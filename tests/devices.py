"""A stand-in for an accelerator: tensors that compute on the CPU, and count each read."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_READS = {"item", "tolist", "cpu", "__bool__", "__float__", "__int__", "__index__", "__array__"}
_READS |= {"nonzero", "bincount", "unique", "masked_select"}


class Remote(torch.Tensor):
    reads = 0
    is_cpu = False

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name == "numpy":
            raise TypeError("can't convert a device's tensor to numpy")
        if name in _READS or (
            name == "to" and any(a == "cpu" for a in args[1:2] if type(a) is str)
        ):
            Remote.reads += 1
            with torch._C.DisableTorchFunctionSubclass():
                return func(args[0].as_subclass(torch.Tensor), *args[1:], **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)


def remote(context):
    return {
        key: item.clone().as_subclass(Remote) if torch.is_tensor(item) else item
        for key, item in context.items()
    }


class _Counting(TorchDispatchMode):
    operations = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operations += not func.is_view
        return func(*args, **(kwargs or {}))


def queued_a_step(obs, steps, rows=64, loop="batches"):
    """The operations other than views that `obs` queues on a device for each step."""
    y = torch.zeros(rows, dtype=torch.long, device="meta")
    context = {"predictions": torch.zeros(rows, 10, device="meta"), "targets": y}
    wanted = ["loss", *(each.key for each in obs if hasattr(each, "key"))]
    context |= {key: torch.zeros((), device="meta") for key in wanted}
    with _Counting() as counting:
        if loop == "end_batch":
            for step in range(steps):
                obs.end_batch(step, None, context)
        else:
            for _ in obs.steps(steps) if loop == "steps" else obs.batches(range(steps)):
                obs.record(**context)
    return counting.operations / steps
