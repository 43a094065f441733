"""Replaying whole updates from CUDA graphs."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch

from d4rl_tasks import UserError

EAGER_CALLS_BEFORE_CAPTURE = 3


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
