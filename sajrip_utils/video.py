"""--capture-video: one episode as an MP4 file."""

import os
import sys
from pathlib import Path

import gymnasium as gym
import imageio
import numpy as np

from d4rl_tasks import UserError
from d4rl_tasks.files import replacing
from d4rl_tasks.tasks import Simulator
from sajrip_utils import evaluation
from sajrip_utils.protocols import Args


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


def record(policy: evaluation.Act, camera: gym.Env, run_dir: Path, args: Args, step: int) -> None:
    path = run_dir / "videos" / f"step-{step}.mp4"
    path.parent.mkdir(exist_ok=True)
    fps = camera.metadata.get("render_fps", 30)
    with replacing(path) as scratch, evaluation.own_stream(args.seed, step) as rng:
        with imageio.get_writer(scratch.absolute(), fps=fps, macro_block_size=2) as video:
            add_frame = video.append_data  # type: ignore[attr-defined]
            evaluation.play(policy, [camera], rng, args.max_episode_steps, watch=lambda: add_frame(np.asarray(camera.render())))
    print(f"recorded {path}", file=sys.stderr)
