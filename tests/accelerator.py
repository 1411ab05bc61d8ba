"""A stand-in for an accelerator with two devices, "acc:0" and "acc:1". It computes on the CPU.

Like CUDA, it refuses an operation on tensors from different devices, and has a generator for each. Without
`has_float64` it refuses that dtype, as Apple's MPS does. Importing this registers it for the whole process.
"""

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
# They may take indices that are on the CPU.
_INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
_FACTORIES = [aten.empty.memory_format, aten.empty_strided.default, aten.eye.default, aten.eye.m]
_FACTORIES += [aten.arange.default, aten.arange.start, aten.arange.start_step]


class Backend(_DummyBackendModule):
    has_float64 = True

    def __init__(self):
        self.generators = [torch.Generator().manual_seed(index) for index in range(2)]

    def device_count(self):
        return len(self.generators)

    def manual_seed_all(self, seed):
        for generator in self.generators:
            generator.manual_seed(seed)

    def get_rng_state(self, device=0):
        return self.generators[getattr(device, "index", device) or 0].get_state()

    def set_rng_state(self, state, device=0):
        self.generators[getattr(device, "index", device) or 0].set_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


class Remote(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, device):
        if values.dtype == torch.float64 and not backend.has_float64:
            raise TypeError("this device has no float64.")
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, **layout, device=device)

    def __init__(self, values, device):
        self.held = values

    def __repr__(self):
        return f"{self.held} on {self.device}"

    def __deepcopy__(self, known):
        copy = Remote(self.held.clone(), self.device)
        copy = torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy
        return known.setdefault(id(self), copy)

    def __reduce_ex__(self, protocol):
        return self.held.__reduce_ex__(protocol)

    def untyped_storage(self):
        return self.held.untyped_storage()

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _run(func, *args, **kwargs or {})


def _on_the_cpu(value):
    if isinstance(value, torch.device):
        return torch.device("cpu") if value.type == "acc" else value
    return value.held if isinstance(value, Remote) else value


def _run(func, *args, **kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    may_be_anywhere = func in _INDEXING and isinstance(args[0], Remote)
    placed = [
        x for x in tensors if isinstance(x, Remote) or (x.ndim and (x.is_floating_point() or not may_be_anywhere))
    ]
    if len(devices := {x.device for x in placed}) > 1 and func is not aten.copy_.default:
        raise RuntimeError(f"{func} got tensors on {sorted(map(str, devices))}.")
    device = kwargs.get("device") or placed[0].device
    device = torch.device("acc", device.index or 0) if device.type == "acc" else device
    if is_random := device.type == "acc" and torch.Tag.nondeterministic_seeded in func.tags:
        cpus = torch.get_rng_state()
        torch.set_rng_state(backend.get_rng_state(device))
    result = func(*tree_map(_on_the_cpu, args), **tree_map(_on_the_cpu, kwargs))
    if is_random:
        backend.set_rng_state(torch.get_rng_state(), device)
        torch.set_rng_state(cpus)
    written = {id(_on_the_cpu(x)): x for x in tensors} if func._schema.is_mutable else {}

    def back(x):
        if id(x) in written:
            return _with_its_new_shape(written[id(x)])
        return Remote(x, device) if isinstance(x, torch.Tensor) and device.type == "acc" else x

    return tree_map(back, result)


def _with_its_new_shape(tensor):
    if isinstance(tensor, Remote) and (tensor.shape, tensor.stride()) != (tensor.held.shape, tensor.held.stride()):
        with torch.utils._mode_utils.no_dispatch(), torch._C._PreserveDispatchKeyGuard():
            torch._C._set_meta_in_tls_dispatch_include(True)
            tensor.resize_(tensor.held.shape).as_strided_(tensor.held.shape, tensor.held.stride())
    return tensor


def _copy_from(source, target, non_blocking=False):
    _on_the_cpu(target).copy_(_on_the_cpu(source))
    return target


_setup_privateuseone_for_python_backend("acc", backend := Backend())
_library = torch.library.Library("aten", "IMPL")
_library.impl("_copy_from", _copy_from, "PrivateUse1")
for _factory in _FACTORIES:
    _library.impl(_factory, lambda *args, _func=_factory, **kwargs: _run(_func, *args, **kwargs), "PrivateUse1")
# Autograd has a thread for the first device alone.
torch.autograd._engine_run_backward = torch.autograd.set_multithreading_enabled(False)(
    torch.autograd._engine_run_backward
)
torch.autograd.set_multithreading_enabled(True)
torch.__future__.set_swap_module_params_on_conversion(True)
