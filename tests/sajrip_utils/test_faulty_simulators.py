"""Training and export do not depend on the simulator's health."""

import json

import numpy as np
import pytest
from helpers import progress, result

from benchmark.baselines.synthetic import random_arrays
from d4rl_tasks import UserError
from sajrip_utils import checkpoints, evaluation


@pytest.fixture
def train_on(train, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "MAX_EPISODE_STEPS", 50)
    np.savez(path := tmp_path / "log.npz", **random_arrays(3, 1, rows=200))
    return lambda fault, **flags: train(env_id=f"faulty_env:{fault}-v0", dataset_path=path, hidden_sizes=(8, 8), **flags)


@pytest.mark.parametrize(
    ("fault", "workers", "message"),
    [
        ("Raises", 0, "raised ZeroDivisionError: the tank is empty"),
        ("NanState", 0, "observation that is NaN"),
        ("NanReward", 1, "reward of nan"),
        ("Crashes", 1, "crashed or was killed"),
        ("Long", 0, "after 50 steps; --max-episode-steps"),
    ],
)
def test_the_fault_is_named_after_everything_is_saved(fault, workers, message, train_on, tmp_path):
    with pytest.raises(UserError, match=f"3 of 3 evaluations failed; at update 12, .*{message}"):
        train_on(fault, eval_workers=workers)
    folder = tmp_path / "run"
    summary = json.loads((folder / "result.json").read_text(), parse_constant=pytest.fail)
    assert summary["episodic_return"] is None and message in summary["simulator_fault"]
    assert checkpoints.read(folder)["step"] == 12 and (folder / "policy.pt2").exists() and len(progress(folder)) == 3


def test_the_limit_on_episodes_can_be_raised(train_on):
    assert result(train_on("Long", max_episode_steps=70))["episodic_return"] == 70
