"""Whole runs on a device that refuses to mix with the CPU. The test runs this file, since that device needs its own process."""

import itertools
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from helpers import CPU, ROOT, TINY, result
from torch.export.passes import move_to_device_pass

import sajrip_continuous
import sajrip_gaussian_ablation
from sajrip_utils import checkpoints, devices, export
from sajrip_utils.logs import RETURN


def test_both_scripts_and_recipes_train_resume_move_and_export(tmp_path):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests"))), "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, __file__, tmp_path], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [result(run)["device"] for run in tmp_path.glob("*/moved")] == ["second"] * 4


def check(script, recipe, folder, device):
    def train(name, updates, cuda):
        small = {
            "hidden_sizes": (8, 6),
            "num_smooth_states": 8 * (recipe == "paper"),
            "warm_start_steps": 2,
            "eval_frequency": 50,
        }
        script.train(
            script.Args(**TINY | small | {"run_dir": folder / name, "total_timesteps": updates, "cuda": cuda, "recipe": recipe})
        )
        return checkpoints.read(folder / name)

    last = 101 if recipe == "tuned" else 10  # the tuned recipe weighs its critics at update 100
    with mock.patch.object(export, "export_policy"):
        train("moved", 3, cuda=True)
        there, here = train("moved", 6, cuda=True), train("cpu", 6, cuda=False)
        for part in ("networks", "optimizers"):
            torch.testing.assert_close(there[part], here[part])
        assert there["rows"][0][RETURN] == pytest.approx(here["rows"][0][RETURN], rel=1e-3)
        train("moved", last - 2, cuda=False)
    saved = train("moved", last, cuda=True)
    assert saved["optimizers"]["q_optimizer"][0]["step"] == last and bool(saved["others"]["agreement"]) == (recipe == "tuned")

    observations, actions = torch.randn(5, 3), []
    for place in (CPU, device):
        policy = move_to_device_pass(torch.export.load(folder / "moved" / "policy.pt2"), place).module()
        torch.manual_seed(0)
        actions.append(policy(observations.to(place)))
    assert actions[1].device == device and torch.allclose(actions[0], actions[1].cpu(), atol=1e-5)


if __name__ == "__main__":
    from second_device import DEVICE

    for mix_up in (
        lambda x: x + torch.ones(2),
        lambda x: torch.ones(2)[x.long()],
        lambda x: torch.zeros(()).add_(x[0]),
        torch.Tensor.numpy,
    ):
        with pytest.raises((RuntimeError, TypeError)):
            mix_up(torch.ones(2, device=DEVICE))
    devices.choose = lambda cuda: DEVICE if cuda else CPU
    for script, recipe in itertools.product((sajrip_continuous, sajrip_gaussian_ablation), ("paper", "tuned")):
        check(script, recipe, Path(sys.argv[1], f"{script.__name__}-{recipe}"), DEVICE)
