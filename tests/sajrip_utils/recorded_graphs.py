"""A stand-in for CUDA graphs on the CPU: a capture records the ATen calls, and a replay repeats them on the same storages.

As on a GPU, a capture leaves the tensors and the random stream as they were, Python's numbers are frozen, and reading a
value on the host fails the capture and leaves the generator unusable. Calls on different streams are ordered only by
events, so a replay runs each as late as those allow.
"""

from contextlib import contextmanager
from functools import cached_property

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from sajrip_utils import graphs

HOST_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Stream:
    """Its events are the sets of calls that must have ended."""

    def __init__(self):
        self.ended = set()

    def record_event(self):
        return set(self.ended)

    def wait_event(self, event):
        self.ended |= event

    def wait_stream(self, other):
        self.wait_event(other.ended)


class Graph(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self.gpu, self.calls, self.overwritten, self.last_draw = gpu, {}, [], set()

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
            call, after = object(), self.gpu.current.record_event()
            if torch.Tag.nondeterministic_seeded in function.tags:  # a GPU gives each draw its place in the stream beforehand
                after, self.last_draw = after | self.last_draw, {call}
            self.calls[call] = after, (function, *addresses[:2], tensors(addresses[2]))
            self.gpu.current.ended.add(call)
        return result

    @cached_property
    def order(self):
        left, order = dict(self.calls), []
        while left:
            order.append(left.pop(next(call for call in reversed(left) if left[call][0].isdisjoint(left)))[1])
        return order

    @torch.no_grad()
    def replay(self):
        self.gpu.replays += 1
        for function, args, kwargs, outputs in self.order:
            for output, value in zip(outputs, tensors(function(*args, **kwargs)), strict=False):
                output.copy_(value)


class Gpu:
    """Takes the place of the parts of torch.cuda that `graphs` uses, and counts what is done."""

    def __init__(self, monkeypatch):
        self.captures, self.replays, self.generator_is_stuck, self.current = 0, 0, False, Stream()
        parts = {"CUDAGraph": lambda: Graph(self), "graph": self.capture, "default_generators": [self], "current_device": int}
        parts |= {"Stream": Stream, "stream": self.on, "current_stream": lambda: self.current, "synchronize": lambda: None}
        for name, part in parts.items():
            monkeypatch.setattr(torch.cuda, name, part)
        monkeypatch.setattr(graphs, "wanted", lambda asked, *_: bool(asked))

    @contextmanager
    def on(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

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
