"""A stand-in for an accelerator: tensors that compute on the CPU, and count each read."""

import torch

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
