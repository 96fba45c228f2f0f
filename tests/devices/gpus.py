"""Two GPUs emulated on the CPU, and a count of the times that the host waits for a GPU, real or emulated.

An emulated tensor is a CPU tensor whose storage carries a device's name. It says that it is on "cuda:n", so
the code under test takes its CUDA branches, and it obeys CUDA's rules on what may meet what. The kernels are
the CPU's, and backward passes are not policed.
"""

import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
FREE_BYTES = 40 * 10**9
INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
ANY_DEVICES = {"copy_", "expand_as", "view_as", "__set__", "_has_compatible_shallow_copy_type"}
TO_PYTHON = {"item", "tolist", "cpu", "equal", "allclose", "__bool__", "__int__", "__float__", "__index__"}
SIZED_BY_VALUES = {"nonzero", "argwhere", "unique", "unique_consecutive", "masked_select", "bincount"}


@contextmanager
def gpus(count=1):
    """Real GPUs if there are that many, and otherwise emulated ones."""
    if torch.cuda.device_count() >= count:
        yield
        return
    memory = {"mem_get_info": (FREE_BYTES, FREE_BYTES), "memory_reserved": 0, "memory_allocated": 0}
    answers = {name: lambda _, value=value: value for name, value in memory.items()}
    with patch.multiple(torch.cuda, **answers), patch("torch.autograd.grad", grad), Emulation():
        yield


def tensors_in(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def home(x):
    return x.device if x.is_meta else getattr(x.untyped_storage(), "home", CPU)


def placed(result, device):
    for x in tensors_in([result]) if device.type == "cuda" else ():
        x.untyped_storage().home = device
    return result


def as_device(name):
    device = torch.device("cuda", name) if isinstance(name, int) else torch.device(name)
    return torch.device("cuda", device.index or 0) if device.type == "cuda" else torch.device(device.type)


class Emulation(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        if name == "__get__":
            return self.attribute(func, *args)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self.move(name, *args, **kwargs)
        if name in ANY_DEVICES or name in ("device", "_parse_to"):
            return func(*args, **kwargs)
        if kwargs.get("device") is not None:  # a factory
            device = as_device(kwargs["device"])
            kwargs = {**kwargs, "device": CPU if device.type == "cuda" else device}
        else:
            device = self.common_device(name, args, kwargs)
        if device.type == "cuda" and name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {device} device type tensor to numpy")
        if device.type == "cuda" and kwargs.get("generator"):
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        result = func(*args, **kwargs)
        if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor) and home(args[0]) != device:
            result = result.clone()
        return placed(result, device)

    def attribute(self, getter, x):
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cpu", "is_cuda"):
            return home(x) if name == "device" else name == f"is_{home(x).type}"
        if name == "grad_fn" and x.grad_fn:  # for gradients that are asked for at an edge of the graph
            x.grad_fn.metadata["home"] = home(x)
        return placed(getter(x), home(x)) if name == "grad" else getter(x)

    def common_device(self, name, args, kwargs):
        found = list(tensors_in([*args, *kwargs.values()]))
        if len(devices := set(map(home, found))) > 1:
            # The CPU may supply indices, and scalars that are neither written to nor joined.
            free = list(tensors_in(args[1:2])) if name in INDEXING else []
            if name == "__setitem__" and is_plain_index(args[1]):
                return home(args[0])  # which is a copy
            if name not in ("stack", "cat"):
                written = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
                free += [x for x in found[written:] if x.ndim == 0]
            devices = {home(x) for x in found if home(x) != CPU or not any(x is y for y in free)}
            if len(devices) > 1:
                raise RuntimeError(f"{name}: expected all tensors on one device, but found {devices}")
        return devices.pop() if devices else CPU

    def move(self, name, x, *args, device=None, dtype=None, copy=False, **_):
        device = {"cpu": CPU, "cuda": 0}.get(name, device)
        for given in args:
            if isinstance(given, Tensor):
                device, dtype = home(given), given.dtype
            elif isinstance(given, torch.dtype):
                dtype = given
            elif given is not None and not isinstance(given, bool):
                device = given
        device = home(x) if device is None else as_device(device)
        real = CPU if device.type == "cuda" else device
        return placed(x.to(real, dtype or x.dtype, copy=copy or device != home(x)), device)


def grad(outputs, inputs, *args, real=torch.autograd.grad, **kwargs):
    """Each gradient is where its input is."""
    inputs = [inputs] if isinstance(inputs, Tensor) else inputs
    with torch._C.DisableTorchFunction():
        found = real(outputs, inputs, *args, **kwargs)
        homes = [home(x) if isinstance(x, Tensor) else x.node.metadata["home"] for x in inputs]
        return tuple(x if x is None else placed(x.clone(), at) for x, at in zip(found, homes, strict=True))


def is_plain_index(index):
    return all(map(is_plain_index, index)) if isinstance(index, tuple) else not hasattr(index, "__len__")


class Waits(TorchFunctionMode):
    """Counts, by the file that asks, each call that brings a value back from a GPU."""

    def __init__(self):
        super().__init__()
        self.places = Counter()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, result = func.__name__, func(*args, **(kwargs or {}))
        first = args[0] if args and isinstance(args[0], Tensor) else None
        if name in INDEXING:
            waits = any(x.is_cuda and x.dtype == torch.bool for x in tensors_in(args[1:2]))
        elif name in ("to", "copy_", "tensor", "as_tensor"):
            waits = result.is_cpu and any(x.is_cuda for x in tensors_in(args))
        else:
            sized = name in SIZED_BY_VALUES or (name == "where" and len(args) == 1)
            waits = (sized or name in TO_PYTHON) and first is not None and first.is_cuda
        if waits:
            self.places[Path(sys._getframe(1).f_code.co_filename).name, name] += 1
        return result
