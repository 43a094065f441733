"""Roll a behaviour policy out in our simulator and write a dataset in D4RL's layout.

    python -m benchmark.rebuild_dataset --env-id halfcheetah-medium-v0 --policy halfcheetah-medium.npz --output cheetah.hdf5

The policy file is an .npz of `<layer>/weight` and `<layer>/bias` arrays: one of D4RL's tanh-Gaussian locomotion
policies, or a DAPG expert for an Adroit task. docs/results.md describes both. The result is not D4RL's file, and
runs on it are marked so.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import tyro

from d4rl_tasks import UserError, load_task, plain_errors
from d4rl_tasks.data import generate
from d4rl_tasks.files import replacing


def load_policy(path: Path) -> Callable[[np.ndarray, np.random.Generator], np.ndarray]:
    with np.load(path, allow_pickle=False) as file:
        p = dict(file)

    def layer(name: str, x: np.ndarray) -> np.ndarray:
        return p[f"{name}/weight"] @ x + p[f"{name}/bias"]

    def locomotion(observation: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        h = layer("fc1", layer("fc0", observation.astype(np.float32)).clip(min=0)).clip(min=0)
        return np.tanh(rng.normal(layer("last_fc", h), np.exp(layer("last_fc_log_std", h).clip(-20, 2))))

    def dapg(observation: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        h = np.tanh(layer("fc1", np.tanh(layer("fc0", (observation - p["in_shift"]) / (p["in_scale"] + 1e-8)))))
        return rng.normal(layer("last_fc", h) * p["out_scale"] + p["out_shift"], np.exp(p["log_std"])).clip(-1, 1)

    return dapg if "in_shift" in p else locomotion


def rebuild(env_id: str, policy: Path, output: Path, rows: int = 1_000_000, seed: int = 0) -> None:
    """Write `rows` steps of `policy` in the simulator of `env_id` to `output`, and print the data's return."""
    if output.exists():
        raise UserError(f"{output} exists already")
    if rows < 2 or seed < 0:
        raise UserError("--rows must be at least 2, and --seed at least 0")
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        arrays = generate.roll_out(env_id, load_policy(policy), rows, seed)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{policy} is not a policy file for {env_id} ({error})") from error
    with replacing(output) as scratch:
        generate.save(scratch, arrays)
    data = load_task(env_id, output).data
    print(f"mean return {data['episodic_return']}, normalized score {data['normalized_score']}")


if __name__ == "__main__":
    with plain_errors():
        tyro.cli(rebuild, description=__doc__)
