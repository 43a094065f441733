"""policy.pt2: the policy as a program that needs only PyTorch."""

import io
from pathlib import Path

import torch
from torch import nn

from d4rl_tasks.files import write_whole


def export_policy(run_dir: Path, policy: nn.Module, state_dim: int) -> None:
    """Any number of observations in, as many actions out."""
    program = torch.export.export(policy, (torch.zeros(2, state_dim),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it would carry this machine's paths into a file made for sharing
    torch.export.save(program, buffer := io.BytesIO())
    write_whole(run_dir / "policy.pt2", buffer.getvalue())
