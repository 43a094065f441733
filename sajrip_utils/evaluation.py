"""Running a policy in its simulator: in this process, in worker processes, or for a video.

Evaluation always runs on one CPU thread with a random stream of its own. So it leaves training as it was, and its
result does not depend on where it runs.
"""

import functools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
import imageio
import numpy as np
import torch
from torch import nn

from d4rl_tasks.errors import UserError
from d4rl_tasks.files import replacing
from d4rl_tasks.tasks import Simulator
from sajrip_utils import speed

EPISODES_AT_ONCE = 32
MOST_WORKERS = 4


@functools.cache
def _env(simulator: Simulator, slot: int) -> gym.Env:
    return simulator.make()


@contextmanager
def _own_stream(seed: int, step: int) -> Iterator[np.random.Generator]:
    rng, threads = np.random.default_rng([seed, step]), torch.get_num_threads()
    speed.use_fastest_float32()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(int(rng.integers(2**63)))  # torch.manual_seed would seed the GPU too
            yield rng
    finally:
        torch.set_num_threads(threads)


def _play(
    policy: nn.Module, envs: list[gym.Env], rng: np.random.Generator, watch: Callable[[], Any] = lambda: None
) -> list[float]:
    """One episode in each env, with one call of the policy for all that are still going."""
    going = {i: env.reset(seed=int(rng.integers(2**31)))[0] for i, env in enumerate(envs)}
    returns = [0.0] * len(envs)
    while going:
        watch()
        actions = policy(torch.from_numpy(np.array(list(going.values()), dtype=np.float32))).numpy()
        for i, action in zip(list(going), actions, strict=True):
            going[i], reward, terminated, truncated, _ = envs[i].step(action)
            returns[i] += float(reward)
            if terminated or truncated:
                del going[i]
    return returns


def mean_return(policy: nn.Module, simulator: Simulator, episodes: int, seed: int, step: int) -> float:
    envs = [_env(simulator, slot) for slot in range(min(episodes, EPISODES_AT_ONCE))]
    returns: list[float] = []
    with _own_stream(seed, step) as rng:
        while len(returns) < episodes:
            returns += _play(policy, envs[: episodes - len(returns)], rng)
    return float(np.mean(returns))


def _start_worker() -> None:
    """Leave Ctrl-C to the trainer, and end when it ends, even if it was killed."""

    def follow_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=follow_parent, daemon=True).start()


def _in_worker(policy: bytes, *arguments: Any) -> float:
    return mean_return(pickle.loads(policy), *arguments)  # pickled by the trainer a moment ago, never read from a file


class Evaluator:
    """Scores policies in `workers` processes, or at once in this one if that is 0. None is one for each spare core."""

    def __init__(self, simulator: Simulator | None, episodes: int, seed: int, workers: int | None, device: torch.device) -> None:
        if workers is None:
            cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
            workers = min(MOST_WORKERS, max(0, cores - (torch.get_num_threads() if device.type == "cpu" else 1)))
        self.simulator, self.episodes, self.seed, self.workers = simulator, episodes, seed, workers
        self.pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker) if workers else None

    def submit(self, policy: nn.Module, step: int) -> Future:
        arguments = (self.episodes, self.seed, step)
        if self.pool and self.simulator:
            return self.pool.submit(_in_worker, pickle.dumps(policy), self.simulator, *arguments)
        future: Future = Future()
        future.set_result(mean_return(policy, self.simulator, *arguments) if self.simulator else None)
        return future

    def close(self) -> None:
        if self.pool:
            for worker in self.pool._processes.values():  # what Python 3.14 calls kill_workers()
                worker.kill()
            self.pool.shutdown(cancel_futures=True)


def open_camera(simulator: Simulator | None) -> gym.Env:
    """An env that has drawn its first frame, so that a machine which cannot draw says so before training."""
    if simulator is None:
        raise UserError("--capture-video needs a simulator, and this task has none")
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
    try:
        env = simulator.make("rgb_array")
        env.reset(seed=0)
        np.asarray(env.render(), dtype=np.uint8)
    except Exception as error:  # each OpenGL backend fails in its own way
        raise UserError(
            f"--capture-video cannot draw {simulator.env_id} ({type(error).__name__}: {error}).\n"
            "Without a display, MuJoCo needs EGL (apt install libegl1), or OSMesa (libosmesa6) and MUJOCO_GL=osmesa."
        ) from error
    return env


def record_video(policy: nn.Module, camera: gym.Env, run_dir: Path, seed: int, step: int) -> None:
    path = run_dir / "videos" / f"step-{step}.mp4"
    path.parent.mkdir(exist_ok=True)
    fps = camera.metadata.get("render_fps", 30)
    with replacing(path) as scratch, _own_stream(seed, step) as rng:
        with imageio.get_writer(scratch.absolute(), fps=fps, macro_block_size=2) as video:
            _play(policy, [camera], rng, watch=lambda: video.append_data(np.asarray(camera.render())))  # type: ignore[attr-defined]
    print(f"recorded {path}", file=sys.stderr)
