import json
import math
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from helpers import ROOT
from torch.distributions import MultivariateNormal, kl_divergence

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


def test_descend_trains_every_parameter_group_and_nothing_else():
    first, second, other = (torch.ones(1, requires_grad=True) for _ in range(3))
    optimizer = torch.optim.SGD([{"params": [first]}, {"params": [second], "lr": 0.25}], lr=0.125)
    toy.descend(optimizer, 2 * first * second * other)
    assert (first.item(), second.item(), other.grad) == (0.75, 0.5, None)


def test_the_cvae_descends_the_squared_error_plus_the_whole_kl(monkeypatch):
    torch.manual_seed(0)
    decoder, encoder, descended = toy.ImplicitGenerator(), toy.network(2, 100), []
    monkeypatch.setattr(toy, "network", lambda *sizes: encoder)
    monkeypatch.setattr(toy, "descend", lambda optimizer, loss: descended.append(loss))
    pairs = torch.randn(20, 2)
    losses = toy.cvae_step(decoder, "cpu", lr=1e-3)(*pairs.chunk(2, dim=1))
    mean, log_std = encoder(pairs).chunk(2, dim=1)
    posterior = MultivariateNormal(mean, scale_tril=log_std.exp().diag_embed())
    kl = kl_divergence(posterior, MultivariateNormal(torch.zeros(50), torch.eye(50))).mean()
    torch.testing.assert_close(descended, [losses["reconstruction_loss"] + kl])


@pytest.fixture
def actions_at_one_state(tmp_path):
    """Fit a model to actions that do not depend on the state. At a single state, only its noise can spread its samples."""

    def fit(name, actions):
        points = np.column_stack([np.random.default_rng(1).normal(size=2000), actions])
        args = toy.Args(gan_epochs=40, cvae_epochs=40, learning_rate=1e-3)
        return toy.fit(name, args, "cpu", tmp_path, points, np.zeros(2000))[:, 1]

    threads = torch.get_num_threads()
    yield fit
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", ["GAN", "CVAE"])
def test_an_implicit_generator_learns_both_actions_of_a_state(name, actions_at_one_state):
    actions = actions_at_one_state(name, np.random.default_rng(0).normal(np.tile([-1, 3], 1000), 0.3))
    assert np.quantile(actions, [0.25, 0.75]) == pytest.approx([-1, 3], abs=0.7)


def test_a_gaussian_generator_learns_where_the_data_is(actions_at_one_state):
    actions = actions_at_one_state("G-CGAN", np.random.default_rng(0).normal(1.5, 0.1, 2000))
    assert actions.mean() == pytest.approx(1.5, abs=0.3)


def test_a_gaussian_generator_samples_the_normal_that_its_network_gives():
    torch.manual_seed(0)
    generator = toy.GaussianGenerator()
    generator.net = torch.nn.Identity()
    actions = generator(torch.tensor([[3, math.log(0.5)]]).expand(10_000, 2))
    assert (actions.mean().item(), actions.std().item()) == pytest.approx((3, 0.5), abs=0.02)


@pytest.mark.parametrize("changes", [{"models": ()}, {"models": ("VAE",)}, {"gan_epochs": 0}, {"learning_rate": math.nan}])
def test_train_refuses_bad_settings_before_it_writes(changes, tmp_path):
    with pytest.raises(toy.UserError):
        toy.train(toy.Args(tmp_path / "run", **changes))
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="this GPU works")
def test_a_gpu_that_torch_cannot_use_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(toy.UserError, match="--no-cuda"):
        toy.train(toy.Args(tmp_path / "run", gan_epochs=1, cvae_epochs=1))
    assert not (tmp_path / "run").exists() and toy.choose_device(cuda=False) == "cpu"


def test_it_trains_when_pasted_into_a_notebook(monkeypatch, tmp_path):
    notebook = types.ModuleType("__main__")  # no __file__, and nothing that a worker could import
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    monkeypatch.setattr(sys, "argv", ["ipykernel_launcher.py", "-f", "kernel.json"])
    exec((ROOT / "toy_eight_gaussian.py").read_text(encoding="utf-8"), vars(notebook))
    result = notebook.train(notebook.Args(str(tmp_path), models=("GAN",), gan_epochs=1))
    assert result == json.loads((tmp_path / "result.json").read_text()) and list(result["models"]) == ["GAN"]


def test_the_script_writes_its_figures_and_keeps_an_earlier_run(tmp_path):
    command = [sys.executable, ROOT / "toy_eight_gaussian.py", "--run-dir", tmp_path, "--gan-epochs", "1", "--cvae-epochs", "1"]
    subprocess.run(command, check=True)
    assert set(json.loads((tmp_path / "result.json").read_text())["models"]) == {"CVAE", "CGAN", "G-CGAN", "GAN", "G-GAN"}
    assert all((tmp_path / f"figure{n}.{kind}").stat().st_size > 5000 for n in "12" for kind in ("png", "pdf"))
    with pytest.raises(toy.UserError, match="is not empty"):
        toy.train(toy.Args(tmp_path))
