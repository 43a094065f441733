"""A second device that is really the CPU. As CUDA does, it refuses to mix devices, and NumPy cannot read its tensors.

Importing this registers the device for good, so it belongs in a process of its own.
"""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("second")
torch.accelerator.current_accelerator = lambda check_available=False: None  # it has no streams for Adam to ask about

DEVICE, aten = torch.device("second", 0), torch.ops.aten
COPIES = {aten.copy_.default, aten._to_copy.default}


def run(function, *args, **kwargs):
    inputs = args[:1] if function is aten.index.Tensor else (args, kwargs)  # indices may be on the host
    strangers = [x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor) and not isinstance(x, OnDevice)]
    if function not in COPIES and any(x.ndim or (function._schema.is_mutable and x is args[0]) for x in strangers):
        raise RuntimeError(f"{function}: expected all tensors to be on the same device")
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{function}: expected a generator of the tensor's device")
    stays = (kwargs.get("device") or DEVICE).type == DEVICE.type
    plain_args, plain_kwargs = tree_map_only(OnDevice, lambda x: x.values_, (args, kwargs))
    result = function(*plain_args, **plain_kwargs | ({"device": torch.device("cpu")} if kwargs.get("device") else {}))
    if function is aten.copy_.default:
        return args[0]
    return return_and_correct_aliasing(function, args, kwargs, tree_map_only(torch.Tensor, OnDevice, result)) if stays else result


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=DEVICE
        )
        tensor.values_ = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return run(function, *args, **kwargs or {})

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy


LIBRARY = torch.library.Library("aten", "IMPL")
for factory in (aten.empty.memory_format, aten.empty_strided.default):
    LIBRARY.impl(factory, lambda *args, factory=factory, **kwargs: run(factory, *args, **kwargs), "PrivateUse1")
LIBRARY.impl("_copy_from", lambda source, target, non_blocking=False: run(aten.copy_.default, target, source), "PrivateUse1")
