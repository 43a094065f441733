import json
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import ROOT

import toy_eight_gaussian as toy

ANGLES = np.arange(8) * math.pi / 4
RING = math.sqrt(2) * np.column_stack([np.cos(ANGLES), np.sin(ANGLES)])


def test_the_dataset_is_algorithm_3():
    points = toy.eight_gaussians(np.random.default_rng(0), 40_000)
    nearest = np.linalg.norm(points[:, None] - RING, axis=2).argmin(axis=1)
    np.testing.assert_allclose(np.bincount(nearest) / 40_000, 1 / 8, atol=0.006)
    np.testing.assert_allclose(np.cov((points - RING[nearest]).T), 2e-4 * np.eye(2), atol=5e-6)
    assert toy.eight_gaussians(np.random.default_rng(0)).shape == (2000, 2)


def test_measures_of_hand_built_samples():
    # 50% on one centre, 2% just inside the reach of another, 1% on a third, and 47% just outside the reach of a fourth
    samples = np.repeat([[1, 1], [-1, 1.149], [1, -1], [-1, -1.151]], [50, 2, 1, 47], axis=0)
    new = np.array([[0, 0], [1, 1], [2, 2], [0, -math.sqrt(2)]])
    assert toy.measure(samples, new) == pytest.approx({"modes": 2, "near_centre": 0.53, "circle_distance": math.sqrt(2) / 2})
    assert toy.measure(RING, RING) == pytest.approx({"modes": 8, "near_centre": 1, "circle_distance": 0})


@pytest.mark.parametrize("joint", [False, True])
def test_only_joint_matching_draws_states_of_its_own(joint):
    states, generator, seen = torch.arange(500.0)[:, None], toy.ImplicitGenerator(), []
    generator.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    toy.gan_step(generator, states, joint, lr=1e-3)(states[:100], states[:100])
    assert torch.equal(seen[0], states[:100]) != joint and torch.isin(seen[0], states).all()


@pytest.mark.parametrize("name", ["GAN", "G-CGAN", "CVAE"])
def test_models_learn_where_the_data_is(name, tmp_path):
    points = np.random.default_rng(0).normal([0, 1.5], [1, 0.1], (2000, 2))
    threads = torch.get_num_threads()
    samples = toy.train(
        name, toy.Args(gan_epochs=30, cvae_epochs=30, learning_rate=1e-3, cuda=False), tmp_path, points, points[:, 0]
    )
    torch.set_num_threads(threads)
    assert samples[:, 1].mean() == pytest.approx(1.5, abs=0.3)


def test_the_script_writes_its_figures_and_keeps_an_earlier_run(tmp_path):
    command = [sys.executable, ROOT / "toy_eight_gaussian.py", "--run-dir", tmp_path, "--gan-epochs", "1", "--cvae-epochs", "1"]
    subprocess.run(command, check=True)
    assert set(json.loads((tmp_path / "result.json").read_text())["models"]) == {"CVAE", "CGAN", "G-CGAN", "GAN", "G-GAN"}
    assert all((tmp_path / f"figure{n}.{kind}").stat().st_size > 5000 for n in "12" for kind in ("png", "pdf"))
    assert b"is not empty" in subprocess.run(command, capture_output=True).stderr
