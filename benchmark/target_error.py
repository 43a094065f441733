"""Measure the smoothed Bellman target on the trained networks of finished runs.

    python -m benchmark.target_error runs/cheetah runs/pen runs/maze

The first table holds each fast path to the precision rule: its RMS error against float64 must be below the RMS effect of
sigma = 3e-4 on the target. The exit status is 1 if one fails. The second compares mirrored noise with the paper's 51 samples.
"""

import dataclasses
import math
import sys
from pathlib import Path
from typing import Any

import torch
import tyro
from torch import Tensor

from benchmark.grid import variants as grid
from d4rl_tasks import Task, plain_errors
from sajrip_utils import agent_state, checkpoints, devices, recipes
from sajrip_utils.saved_runs import load_data

PAPER = {"num_smooth_states": 50, "num_action_samples": 1, "sigma_bellman": 3e-4, "mirrored_noise": False}
PATHS = {
    "float32": {"bfloat16_offsets": False, "compile": False},
    "offsets": {"bfloat16_offsets": True, "compile": False},
    "offsets, compiled": {"bfloat16_offsets": True, "compile": True},
}
MIRRORED_COUNTS = (8, 12, 16, 20, 24, 32, 50)


def trained_agent(saved: dict[str, Any], task: Task, device: torch.device, tuned: bool = True, **changes: Any) -> Any:
    script = grid.SCRIPTS[saved["actor"]]
    agent = script.Agent(recipes.as_stored(script.Args, saved, **PAPER | {"cuda_graphs": False} | changes), task, device)
    agent_state.restore(agent, saved)
    if tuned:
        torch.compiler.reset()
        script.speed_up(agent)
    return agent


def rms(x: Tensor) -> float:
    return float(x.square().mean().sqrt())


@torch.no_grad()
@devices.torch_settings()
def precision(saved: dict[str, Any], task: Task, device: torch.device, paths: dict = PATHS) -> tuple[float, dict[str, float]]:
    """The RMS effect of the state noise, and each path's RMS error, all with the same noise."""
    torch.manual_seed(0)
    exact = trained_agent(saved, task, device, tuned=False)
    for net in (exact.actor_target, exact.qf1_target, exact.qf2_target):
        net.double()
    s_next = exact.dataset[3][exact.sample_rows()]
    s, z = exact.noisy_copies(s_next)
    truth = exact.smoothed_value(s.double(), z.double())
    effect = rms(truth - exact.smoothed_value(s_next[:, None].expand_as(s).double(), z.double()))
    return effect, {
        name: rms(trained_agent(saved, task, device, **path).smoothed_value(s, z) - truth) for name, path in paths.items()
    }


@torch.no_grad()
@devices.torch_settings()
def mirrored(saved: dict[str, Any], task: Task, device: torch.device, draws: int) -> tuple[float, dict[int, float], float, float]:
    """The target's standard deviation with 51 independent samples and with each mirrored count; then two tests of bias.

    At each state, t is the difference of the two estimators' means over its standard error. Without bias, t has mean 0 and RMS 1.
    """
    torch.manual_seed(0)
    agent = trained_agent(saved, task, device, compile=False, bfloat16_offsets=False, batch_size=256)
    s_next, paper = agent.dataset[3][agent.sample_rows()], agent.args

    def sample(**changes: Any) -> Tensor:
        agent.args = dataclasses.replace(paper, **changes)
        return torch.stack([agent.smoothed_value(*agent.noisy_copies(s_next)) for _ in range(draws)]).double()

    independent = sample()
    pairs = {count: sample(mirrored_noise=True, num_smooth_states=count) for count in MIRRORED_COUNTS}
    t = (pairs[20].mean(0) - independent.mean(0)) * math.sqrt(draws) / (pairs[20].var(0) + independent.var(0)).sqrt()
    return rms(independent.std(0)), {count: rms(values.std(0)) for count, values in pairs.items()}, float(t.mean()), rms(t)


def main(runs: list[Path], /, draws: int = 64) -> None:
    """`runs` are run folders whose data is still in place. `draws` is the sample size of the second table; 0 leaves it out."""
    device = devices.choose(cuda=True)
    first = [["task", "updates", "effect of sigma", *PATHS]]
    second = [["task", "51 independent", *(f"{count} mirrored" for count in MIRRORED_COUNTS), "mean t", "RMS t"]]
    failed = False
    for run in runs:
        saved = checkpoints.read(run)
        task = load_data(saved)
        effect, errors = precision(saved, task, device)
        failed |= max(errors.values()) >= effect
        first.append([task.env_id, f"{saved['step']:,}", *(f"{value:.1e}" for value in (effect, *errors.values()))])
        if draws > 1:
            spread, spreads, mean_t, rms_t = mirrored(saved, task, device, draws)
            second.append(
                [task.env_id, *(f"{value:.3g}" for value in (spread, *spreads.values())), f"{mean_t:.2f}", f"{rms_t:.2f}"]
            )
    for header, *rows in (first, second):
        if rows:
            print("\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)), end="\n\n")
    sys.exit("a fast path breaks the precision rule" if failed else 0)


if __name__ == "__main__":
    with plain_errors():
        tyro.cli(main, description=__doc__)
