"""Capturing a CUDA graph with branches, so that operations which share no data run at the same time.

Most of an update's kernels fill a small part of a GPU. Each stays the kernel that it was, so the results do too.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _python_dispatch, _pytree

STREAMS = 8  # each holds a workspace of cuBLAS


class Step(NamedTuple):
    """An operation that has been launched. Sets of steps are bit masks, by the order of launch."""

    upstream: int  # itself, and all that must end before it starts
    done: torch.cuda.Event


class Branches(_python_dispatch.TorchDispatchMode):
    """Puts each operation on a stream, after the last to write what it uses and all that still read what it writes."""

    def __init__(self, streams: list[torch.cuda.Stream]) -> None:
        super().__init__()
        self.tails = dict.fromkeys(streams, 0)  # what each stream's last step has upstream; the longest unused stream first
        self.steps: list[Step] = []
        self.writer: dict[int, int] = defaultdict(int)  # by the address of a storage
        self.readers: dict[int, int] = defaultdict(int)
        self.unseen = 0  # the steps from `as_one`
        self.since_unseen: set[int] = set()  # storages made after the last of them, which they cannot have read
        self.held: list[torch.UntypedStorage] = []  # one that was freed would be handed out while a branch still uses it

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __enter__(self) -> "Branches":
        for stream in self.tails:
            stream.wait_stream(torch.cuda.current_stream())
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        for stream in self.tails:
            torch.cuda.current_stream().wait_stream(stream)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        call = functools.partial(op, *args, **kwargs or {})
        if op.is_view:
            return call()
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | (kwargs or {})
        is_written = torch._C._SchemaInfo(op._schema).is_mutable  # it knows that batch norm writes its statistics
        return self.launch(call, given, [value for name, value in given.items() if is_written(name)])

    def _addresses(self, tree: Any) -> set[int]:
        storages = [leaf.untyped_storage() for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]
        self.held += storages
        return {storage.data_ptr() for storage in storages if storage.nbytes()}

    def launch(self, call: Callable[[], Any], used: Any, written: Any, after: int = 0) -> Any:
        reads, writes = self._addresses(used), self._addresses(written)
        for address in reads:
            after |= self.writer[address]
        for address in writes:
            after |= self.readers[address] | self.unseen * (address not in self.since_unseen)
        # A stream that has nothing else to finish first, and of those the one that is furthest on.
        free = [stream for stream, tail in self.tails.items() if not tail & ~after]
        stream = max(free, key=self.tails.__getitem__, default=next(iter(self.tails)))
        upstream = self.tails.pop(stream)
        while missing := after & ~upstream:
            latest = self.steps[missing.bit_length() - 1]
            stream.wait_event(latest.done)
            upstream |= latest.upstream
        self.tails[stream] = upstream = upstream | 1 << len(self.steps)
        with torch.cuda.stream(stream):
            result = call()
        self.steps.append(Step(upstream, stream.record_event()))
        for address in reads:
            self.readers[address] |= upstream
        self.since_unseen |= (made := self._addresses(result) - reads)
        for address in writes | made:
            self.writer[address] = upstream
        return result


def as_one(function: Callable[..., Any]) -> Callable[..., Any]:
    """One step, taken to read everything: for compiled kernels, which `Branches` cannot see, or many large activations."""

    def call(*inputs: Any, **named: Any) -> Any:
        if not isinstance(branches := _python_dispatch._get_current_dispatch_mode(), Branches):
            return function(*inputs, **named)
        with _python_dispatch._pop_mode_temporarily():
            result = branches.launch(lambda: function(*inputs, **named), (inputs, named), (), 2 ** len(branches.steps) - 1)
        branches.unseen, branches.since_unseen = branches.steps[-1].upstream, set()
        return result

    return call
