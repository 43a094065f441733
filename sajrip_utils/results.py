"""What a finished run says of itself: result.json, and the closing lines."""

import json
import math
import platform
import textwrap
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from d4rl_tasks import Task
from d4rl_tasks.files import write_whole
from d4rl_tasks.tasks import normalize
from sajrip_utils import evaluation, settings
from sajrip_utils.logs import FAULT
from sajrip_utils.protocols import Checkpoint
from sajrip_utils.recipes import AGREE_IN_PART, AGREE_WELL

type Result = dict[str, Any]

FORMAT_VERSION = 2
PACKAGES = ("torch", "numpy", "gymnasium", "gymnasium-robotics", "mujoco", "h5py")
VERDICT_ROWS = 2000
ACTING = {
    "imitates": "The Q term never ran, as the run ended in its warm start: this is an imitator of the log, not the method.",
    "improves": "So the policy seeks to improve on the log: it leans to the actions that the critics rate highest.",
    "stays close": "So the policy stays close to the log's typical action, and follows the critics only as far as they agree.",
    "samples": "Whatever their agreement, the policy draws 10 actions and takes the one that the first critic rates highest.",
}


def verdict(policy: Any, task: Task, agreement: float, q_term_ran: bool) -> dict[str, Any]:
    """What can be told of a policy without running it."""
    rows = np.random.default_rng(0).permutation(len(task.transitions.rewards))[:VERDICT_ROWS]
    logged = task.transitions.actions[rows].astype(np.float64)
    with evaluation.own_stream(0, 0):
        chosen = policy(torch.from_numpy(task.transitions.observations[rows])).numpy()
    names = (task.data.get("columns") or {}).get("actions") or [f"action {i}" for i in range(logged.shape[1])]
    acting = "samples" if not hasattr(policy, "trusts_critics") else "improves" if policy.trusts_critics else "stays close"
    acting = acting if q_term_ran else "imitates"
    how_well = "well" if agreement >= AGREE_WELL else "in part" if agreement >= AGREE_IN_PART else "little"
    text = f"The two critics agree {how_well} on which actions are better ({agreement:.2f}, where 0 is chance and 1 is always). "
    return {
        "critic_agreement": agreement,
        "acting": acting,
        "action_distance": dict(zip(names, np.abs(chosen - logged).mean(axis=0).tolist(), strict=True)),
        "action_deviation": dict(zip(names, logged.std(axis=0).tolist(), strict=True)),
        "text": f"{text}{ACTING[acting]} This is no promise of a return, nor of safety.",
    }


def write(
    run_dir: Path, saved: Checkpoint, task: Task, policy: nn.Module, device: torch.device, score: float, agreement: float
) -> None:
    """`score` is a return, and NaN where there is none."""
    args, episodic_return = saved["args"], None if math.isnan(score) else score
    q_term_ran = saved["step"] - saved["step"] % args.get("policy_frequency", 1) > args["warm_start_steps"]
    faults = [f"at update {row['step']:,}, {row[FAULT]}" for row in saved["rows"] if FAULT in row]
    result = {
        "format_version": FORMAT_VERSION,
        "episodic_return": episodic_return,
        "normalized_score": normalize(episodic_return, task.reference),
        "recipe": args["recipe"],
        "q_term_ran": q_term_ran,
        FAULT: f"{len(faults)} of {len(saved['rows'])} evaluations failed; {faults[-1]}" if faults else None,
        "verdict": verdict(policy, task, agreement, q_term_ran),
        "actor": saved["actor"],
        "script_sha256": settings.combined(saved["scripts"]),
        "args": args,
        "data": saved["data"],
        "versions": {"python": platform.python_version()} | {package: version(package) for package in PACKAGES},
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "cpu_seconds": saved["cpu_seconds"],
    }
    write_whole(run_dir / "result.json", json.dumps(result, indent=2).encode() + b"\n")


def read(run_dir: Path) -> Result:
    return json.loads((run_dir / "result.json").read_text(encoding="utf-8"))


def describe(episodic_return: float | None, score: float | None) -> str:
    if episodic_return is None:
        return "no score"
    return f"return {episodic_return:.1f}" + ("" if score is None else f", normalized score {score:.1f}")


def print_closing_lines(result: Result, run_dir: Path) -> None:
    data = result["data"]
    if told := result.get("verdict"):  # format 1 has none
        print(textwrap.fill(told["text"], 100))
        print("Mean distance of the policy's actions from the logged ones (and the log's standard deviation):")
        columns = (
            f"{name}: {distance:.3g} ({told['action_deviation'][name]:.3g})" for name, distance in told["action_distance"].items()
        )
        print(textwrap.indent("\n".join(columns), "  "))
    print(f"learned policy: {describe(result['episodic_return'], result['normalized_score'])}")
    print(f"dataset:        {describe(data['episodic_return'], data['normalized_score'])}")
    print(f"results in {run_dir}")
