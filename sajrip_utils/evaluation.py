"""Running a policy in its simulator.

Evaluation always runs on one CPU thread with a random stream of its own. So it leaves training as it was, and its
result does not depend on where it runs.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from d4rl_tasks import UserError
from d4rl_tasks.tasks import Simulator
from sajrip_utils import devices

type Act = Callable[[Tensor], Tensor]

EPISODES_AT_ONCE = 32
MAX_EPISODE_STEPS = 10_000  # unless the task's own limit is higher


class SimulatorFault(UserError):
    """The env raised, gave a number that is not finite, or never ended an episode."""


class CannotBuild(SimulatorFault):
    """In a worker this may mean no more than that the env was registered in the trainer's process."""


@functools.cache
def cached_env(simulator: Simulator, slot: int) -> gym.Env:
    try:
        return simulator.make()
    except Exception as error:  # it is the user's code
        raise CannotBuild(f"the env cannot be built: {error}") from error


@contextmanager
def own_stream(seed: int, step: int) -> Iterator[np.random.Generator]:
    rng = np.random.default_rng([seed, step])
    with devices.torch_settings(threads=1), torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(int(rng.integers(2**63)))  # torch.manual_seed would seed the GPU too
        yield rng


@contextmanager
def _blaming_the_env() -> Iterator[None]:
    try:
        yield
    except SimulatorFault:
        raise
    except Exception as error:  # it is the user's code
        cached_env.cache_clear()  # an env that has raised may be past use
        raise SimulatorFault(f"the env raised {type(error).__name__}: {error}") from error


def play(
    policy: Act, envs: list[gym.Env], rng: np.random.Generator, limit: int | None, watch: Callable[[], Any] = lambda: None
) -> list[float]:
    """One episode in each env, with one call of the policy for all that are still going."""
    limit = limit or max(MAX_EPISODE_STEPS, getattr(envs[0].spec, "max_episode_steps", None) or 0)
    returns = [0.0] * len(envs)
    with _blaming_the_env():
        going = {i: env.reset(seed=int(rng.integers(2**31)))[0] for i, env in enumerate(envs)}
    for _ in range(limit):
        with _blaming_the_env():
            watch()
            observations = np.array(list(going.values()), dtype=np.float32)
        if not np.isfinite(observations).all():
            raise SimulatorFault("the env gave an observation that is NaN or infinite")
        actions = policy(torch.from_numpy(observations)).numpy()
        with _blaming_the_env():
            for i, action in zip(list(going), actions, strict=True):
                going[i], reward, terminated, truncated, _info = envs[i].step(action)
                returns[i] += float(reward)
                if not math.isfinite(returns[i]):
                    raise SimulatorFault(f"the env gave a reward of {reward}")
                if terminated or truncated:
                    del going[i]
        if not going:
            return returns
    raise SimulatorFault(f"the env had not ended an episode after {limit:,} steps; --max-episode-steps raises this limit")


def mean_return(policy: Act, simulator: Simulator, episodes: int, seed: int, step: int, limit: int | None = None) -> float:
    """`seed` and `step` choose the episodes."""
    envs = [cached_env(simulator, slot) for slot in range(min(episodes, EPISODES_AT_ONCE))]
    returns: list[float] = []
    with own_stream(seed, step) as rng:
        while len(returns) < episodes:
            returns += play(policy, envs[: episodes - len(returns)], rng, limit)
    return float(np.mean(returns))
