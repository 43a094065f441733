"""The files that hold a run's networks: checkpoint.pt, to resume from, and policy.pt2, to deploy."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from d4rl_tasks.errors import UserError
from d4rl_tasks.files import write_whole

FORMAT_VERSION = 1


def agent_state(agent: Any) -> dict[str, Any]:
    """The state of each network and optimizer that is an attribute of `agent`, by the attribute's name."""
    parts = vars(agent).items()
    return {
        "networks": {name: part.state_dict() for name, part in parts if isinstance(part, nn.Module)},
        "optimizers": {name: part.state_dict()["state"] for name, part in parts if isinstance(part, torch.optim.Optimizer)},
    }


def restore_agent(agent: Any, checkpoint: dict[str, Any]) -> None:
    for name, state in checkpoint["networks"].items():
        getattr(agent, name).load_state_dict(state)
    for name, state in checkpoint["optimizers"].items():
        optimizer = getattr(agent, name)
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})  # its settings stay those of this device


def on_cpu(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: on_cpu(item) for key, item in value.items()}
    return value.cpu() if isinstance(value, torch.Tensor) else value


def write(run_dir: Path, checkpoint: dict[str, Any]) -> None:
    buffer = io.BytesIO()
    torch.save({"format_version": FORMAT_VERSION} | on_cpu(checkpoint), buffer)
    write_whole(run_dir / "checkpoint.pt", buffer.getvalue())


def read(run_dir: Path) -> dict[str, Any]:
    path = run_dir / "checkpoint.pt"
    if not path.is_file():
        raise UserError(f"{run_dir} holds no checkpoint.pt")
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not check the archive's checksums
            intact = archive.testzip() is None
        checkpoint = torch.load(path, map_location="cpu", weights_only=True) if intact else None
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError):
        checkpoint = None
    if not isinstance(checkpoint, dict) or "format_version" not in checkpoint:
        raise UserError(f"{path} is damaged, or was not written by these scripts")
    if checkpoint["format_version"] != FORMAT_VERSION:
        raise UserError(f"{path} has format version {checkpoint['format_version']}; a later release is needed to read it")
    return checkpoint


def export_policy(run_dir: Path, policy: nn.Module, state_dim: int) -> None:
    """Write a program that needs only PyTorch: any number of observations in, as many actions out."""
    program = torch.export.export(policy, (torch.zeros(2, state_dim),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it would carry this machine's paths into a file made for sharing
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    write_whole(run_dir / "policy.pt2", buffer.getvalue())
