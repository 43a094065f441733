"""Train d3rlpy's TD3+BC or IQL on a task's transitions, and write a run folder that the report can read.

`python -m benchmark.compare` runs this. A run that is stopped starts again from the beginning.
"""

import json
import statistics
import time
from dataclasses import dataclass
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch

from d4rl_tasks import Task, UserError, is_adroit, load_task, plain_errors
from d4rl_tasks.data.transitions import Transitions
from d4rl_tasks.files import write_whole
from d4rl_tasks.tasks import normalize
from sajrip_utils import devices, evaluation, flags

LONGEST_EPISODE = 1000  # a maze's log is one long drive, and IQL scales rewards by the range of the episodes' returns


@dataclass
class Args:
    exp_name: Literal["td3bc", "iql"] = "td3bc"
    """the method"""
    env_id: str = "hopper-medium-v0"
    dataset_path: Path | None = None
    run_dir: Path = Path("runs/peer")
    seed: flags.Natural = 0
    total_timesteps: flags.Count = 16_000
    """number of updates"""
    eval_frequency: flags.Count = 800
    eval_episodes: flags.Size = 10
    episodes_every: flags.Count = 800
    """the k-th evaluation plays the same episodes as that of a script's run with this --eval-frequency"""


def episodes(transitions: Transitions) -> list[Any]:
    """d3rlpy keeps episodes, not transitions. These hold exactly the given ones."""
    from d3rlpy.dataset import Episode

    states, actions, rewards, next_states, terminals = transitions
    breaks = np.flatnonzero((next_states[:-1] != states[1:]).any(axis=1) | (terminals[:-1] > 0)) + 1
    starts = [i for start, end in pairwise([0, *breaks, len(states)]) for i in range(start, end, LONGEST_EPISODE)]
    found = []
    for start, end in pairwise([*starts, len(states)]):
        parts = [states[start:end], actions[start:end], rewards[start:end, None]]
        if not terminals[end - 1]:  # of one more row, d3rlpy takes only the state
            parts = list(map(np.vstack, zip(parts, (next_states[end - 1], actions[end - 1], rewards[end - 1]), strict=True)))
        found.append(Episode(*parts, terminated=bool(terminals[end - 1])))
    return found


def build(args: Args, task: Task) -> tuple[Any, Any]:
    """The method with its paper's settings for this kind of task, which are d3rlpy's defaults for locomotion, and its buffer."""
    import d3rlpy
    from d3rlpy import preprocessing

    d3rlpy.seed(args.seed)
    buffer = d3rlpy.dataset.ReplayBuffer(
        d3rlpy.dataset.InfiniteBuffer(), episodes=episodes(task.transitions), action_space=d3rlpy.ActionSpace.CONTINUOUS
    )
    low, high = task.transitions.actions.min(axis=0), task.transitions.actions.max(axis=0)
    margin = (low == high) * 1e-4 * np.maximum(1, abs(low))  # the scaler divides by the range
    config: dict[str, Any] = {
        "observation_scaler": preprocessing.StandardObservationScaler(),
        "action_scaler": preprocessing.MinMaxActionScaler(low - margin, high + margin),
    }
    if args.exp_name == "iql":
        returns = preprocessing.ReturnBasedRewardScaler(multiplier=1000)
        returns.fit_with_transition_picker(buffer.episodes, buffer.transition_picker)
        if returns.return_min > returns.return_max / 2:  # without a poor episode the range is noise, and IQL does not learn
            returns.return_min = 0.0
        config["reward_scaler"] = returns if returns.return_max != returns.return_min else None
        decay = d3rlpy.optimizers.CosineAnnealingLRFactory(args.total_timesteps)
        config["actor_optim_factory"] = d3rlpy.optimizers.AdamFactory(lr_scheduler_factory=decay)
        if is_adroit(args.env_id):
            config |= {"weight_temp": 0.5, "actor_encoder_factory": d3rlpy.models.DefaultEncoderFactory(dropout_rate=0.1)}
    if "antmaze" in args.env_id:
        config["reward_scaler"] = preprocessing.ConstantShiftRewardScaler(-1)
        config |= {"expectile": 0.9, "weight_temp": 10.0} if args.exp_name == "iql" else {}
    config["observation_scaler"].fit_with_transition_picker(buffer.episodes, buffer.transition_picker)
    method = {"td3bc": d3rlpy.algos.TD3PlusBCConfig, "iql": d3rlpy.algos.IQLConfig}[args.exp_name](**config).create("cpu:0")
    method.build_with_dataset(buffer)
    return method, buffer


@devices.torch_settings(threads=1)  # with the faster float32 products that our own runs get
def train(args: Args) -> dict[str, Any]:
    if (args.run_dir / "result.json").exists() or (args.run_dir / "checkpoint.pt").exists():
        raise UserError(f"{args.run_dir} already holds a run; choose another folder")
    task = load_task(args.env_id, args.dataset_path)
    if task.simulator is None:
        raise UserError(f"{args.env_id} has no simulator to score a method in")
    method, buffer = build(args, task)
    args.run_dir.mkdir(parents=True, exist_ok=True)

    def act(states: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(method.predict(states.numpy()))

    rows: list[dict[str, Any]] = []
    cpu_seconds = 0.0
    for done, step in pairwise([*range(0, args.total_timesteps, args.eval_frequency), args.total_timesteps]):
        start = time.process_time()
        for _ in range(done, step):
            method.update(buffer.sample_transition_batch(method.batch_size))
        cpu_seconds += time.process_time() - start
        value = evaluation.mean_return(act, task.simulator, args.eval_episodes, args.seed, (len(rows) + 1) * args.episodes_every)
        score = normalize(value, task.reference)
        rows.append({"step": step, "episodic_return": value, "normalized_score": score, "cpu_seconds": cpu_seconds})
        write_whole(args.run_dir / "progress.csv", pd.DataFrame(rows).to_csv(index=False).encode())

    value = statistics.fmean(row["episodic_return"] for row in rows[-5:])
    result: dict[str, Any] = {"format_version": 2, "episodic_return": value, "normalized_score": normalize(value, task.reference)}
    result |= {"actor": args.exp_name, "args": vars(args), "data": task.data, "device": "cpu"}
    result |= {
        "cpu_seconds": cpu_seconds,
        "script_sha256": None,
        "versions": {name: version(name) for name in ("d3rlpy", "torch")},
    }
    write_whole(args.run_dir / "result.json", json.dumps(result, indent=2, default=str).encode() + b"\n")
    return result


if __name__ == "__main__":
    with plain_errors():
        train(flags.parse(Args, __doc__))
