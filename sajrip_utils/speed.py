"""General ways to make a PyTorch update faster. docs/speed.md gives what each one gains."""

import functools
import os
import shutil
import sysconfig
from collections import Counter
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from d4rl_tasks.errors import UserError

MANY_COPIES = 8  # below this, the Bellman target is too small a part of an update for its tuning to pay
CHUNK_ROWS = 4096
EAGER_CALLS_BEFORE_CAPTURE = 3


@functools.cache
def use_fastest_float32() -> None:
    """Speed up the CPU's float32 arithmetic without changing its precision."""
    if torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported():
        # This setting hands float32 products to oneDNN, which is twice as fast as MKL on AMD. It also permits rounding
        # to bfloat16, which oneDNN does only with AMX. The probe undoes it if a version of the library rounds here too.
        matmul: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        matmul.fp32_precision = "bf16"
        probe = torch.full((512, 400), 1 + 2**-20)
        if not torch.equal(F.linear(probe, torch.eye(300, 400)), probe[:, :300]):
            matmul.fp32_precision = "none"
    # Once it has freed a block this large, glibc keeps smaller ones for reuse rather than faulting in new pages.
    torch.empty(30 * 2**20, dtype=torch.uint8)


def offsets_pay(device: torch.device, copies: int) -> bool:
    if copies < MANY_COPIES:
        return False
    return (
        torch.cuda.is_bf16_supported(including_emulation=False)
        if device.type == "cuda"
        else torch.cpu._is_avx512_bf16_supported()
    )


class SameWeights(nn.Linear):
    """Stands in for `layer` and shares its parameters. Each subclass is another way to compute the same outputs."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias


class OffsetLinear(SameWeights):
    """For inputs (batch, copies, features) whose copies are alike: W x = W mean + W (x - mean).

    The mean goes through in float32 and only the small offsets in bfloat16. Rounding x itself would erase the noise
    that tells the copies apart.
    """

    def forward(self, x: Tensor) -> Tensor:
        mean = x.mean(dim=1, keepdim=True)
        return F.linear(mean, self.weight, self.bias) + F.linear((x - mean).bfloat16(), self.weight.bfloat16())


class NarrowLinear(SameWeights):
    """For few inputs: the bias is the weight of one more input, fixed at 1, so the wide output is written only once."""

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, 1), value=1.0) @ torch.cat([self.weight.T, self.bias[None]])


class DotLinear(SameWeights):
    """For one output: a sum of products, which the compiler can fuse with the activation before it."""

    def forward(self, x: Tensor) -> Tensor:
        return (x * self.weight).sum(dim=-1, keepdim=True) + self.bias


def in_cache_sized_chunks(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Apply a function of (batch, copies, ...) tensors to a few batch rows at a time, so its activations stay in cache."""

    def chunked(*inputs: Tensor) -> Tensor:
        size = 2 ** (max(1, CHUNK_ROWS // inputs[0].shape[1]).bit_length() - 1)  # a power of two divides the usual batches
        return torch.cat([function(*chunk) for chunk in zip(*(x.split(size) for x in inputs), strict=True)])

    return chunked


def should_compile(asked: bool | None, device: torch.device, updates: int, batch_size: int, copies: int) -> bool:
    """Do as asked. By default, compile when there is a compiler and the run is long enough to earn back the wait."""
    can = bool(shutil.which(os.environ.get("CXX", "g++"))) and Path(sysconfig.get_path("include"), "Python.h").exists()
    if asked and not can:
        raise UserError("--compile needs a C++ compiler (g++, or the one named by $CXX) and Python's header files")
    if asked is not None:
        return asked
    if device.type == "cuda":
        return can and updates >= 200_000 and torch.cuda.get_device_capability(device) >= (7, 0)  # Triton's oldest
    return can and copies >= MANY_COPIES and updates * batch_size * copies >= 1e8


def compile_methods(owner: object, names: list[str]) -> None:
    for name in names:
        setattr(owner, name, torch.compile(getattr(owner, name), fullgraph=True, dynamic=False))


def cuda_graphed(update: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Replay `update` from one CUDA graph for each combination of its arguments.

    Each call is exactly one update. Capture needs a few eager calls first, and those are the run's own updates;
    capturing executes nothing. The tensors returned are overwritten by the next replay of the same graph.
    """
    if device.type != "cuda":
        raise UserError("--cuda-graphs needs a CUDA device")
    calls: Counter[tuple] = Counter()
    graphs: dict[tuple, tuple[torch.cuda.CUDAGraph, Any]] = {}
    stream = torch.cuda.Stream()

    def graphed(*mode: Hashable) -> Any:
        calls[mode] += 1
        if calls[mode] <= EAGER_CALLS_BEFORE_CAPTURE:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                outputs = update(*mode)
            torch.cuda.current_stream().wait_stream(stream)
            return outputs
        if mode not in graphs:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream):
                graphs[mode] = graph, update(*mode)
        graph, outputs = graphs[mode]
        graph.replay()
        return outputs

    return graphed
