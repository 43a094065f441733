"""A stand-in for CUDA graphs on the CPU: a capture records the ATen calls, and a replay repeats them on the same storages.

As on a GPU, a capture leaves the tensors and the random stream as they were, Python's numbers are frozen, and reading a
value on the host fails the capture and leaves the generator unusable.
"""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sajrip_utils import graphs

HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Graph(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.calls, self.overwritten = gpu, [], []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, function._schema
        if HOST_READS & set(function.tags) and function is not torch.ops.aten.index.Tensor:
            self.gpu.generator_is_stuck = True
            raise RuntimeError("operation not permitted when stream is capturing")
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
        written = [given.get(argument.name) for argument in schema.arguments if argument.is_write]
        self.overwritten += [(tensor.data, tensor.clone()) for tensor in tensors(written)]
        result = function(*args, **kwargs)
        if function.namespace == "aten" and not function.is_view and torch.Tag.inplace_view not in function.tags:
            addresses = tree_map_only(torch.Tensor, lambda tensor: tensor.data, (args, kwargs, [] if written else result))
            self.calls.append((function, *addresses[:2], tensors(addresses[2])))
        return result

    @torch.no_grad()
    def replay(self):
        self.gpu.replays += 1
        for function, args, kwargs, outputs in self.calls:
            for output, value in zip(outputs, tensors(function(*args, **kwargs)), strict=False):
                output.copy_(value)


class Gpu:
    """Takes the place of the parts of torch.cuda that `graphs` uses, and counts what is done."""

    def __init__(self, monkeypatch):
        self.captures, self.replays, self.generator_is_stuck = 0, 0, False
        parts = {"CUDAGraph": lambda: Graph(self), "graph": self.capture, "default_generators": [self], "current_device": int}
        for name, part in (parts | {"Stream": object, "stream": nullcontext, "synchronize": lambda: None}).items():
            monkeypatch.setattr(torch.cuda, name, part)
        monkeypatch.setattr(graphs, "wanted", lambda asked, *_: bool(asked))

    @contextmanager
    def capture(self, graph, **_):
        self.captures += 1
        stream = torch.get_rng_state()
        try:
            with graph:
                yield
        finally:
            torch.set_rng_state(stream)
            for tensor, before in reversed(graph.overwritten):
                tensor.copy_(before)

    def clone_state(self):
        return self.generator_is_stuck

    def graphsafe_set_state(self, state):
        self.generator_is_stuck = state
