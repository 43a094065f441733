"""Tests that need a GPU. `bash benchmark/gpu_check.sh` runs them and the speed benchmark."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, assert_same_training, progress
from torch.export.passes import move_to_device_pass

import sajrip_continuous
import sajrip_gaussian_ablation
from benchmark import target_error
from benchmark.baselines.eager import Eager
from benchmark.baselines.synthetic import random_task
from d4rl_tasks import load_task
from sajrip_utils import checkpoints, devices

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = torch.device("cuda")
TASK = random_task(11, 3, rows=5000)


@pytest.fixture(autouse=True)
def as_in_a_run():
    with devices.use(cuda=True):
        yield


def build(script=sajrip_continuous, **changes):
    torch.compiler.reset()
    torch.manual_seed(0)
    flags = {"batch_size": 64, "num_smooth_states": 10, "compile": False, "cuda_graphs": False}
    agent = script.Agent(script.Args(**flags | changes), TASK, CUDA)
    return agent, script.speed_up(agent)


def run(update, updates=40, warm_start_steps=20, policy_frequency=2):
    torch.manual_seed(1)
    modes = ((step % policy_frequency == 0, step <= warm_start_steps) for step in range(1, updates + 1))
    return [{tag: value.item() for tag, value in update(*mode).items()} for mode in modes]


def test_updates_equal_the_oracles():
    agent, update = build(bfloat16_offsets=False)
    torch.manual_seed(0)
    oracle = Eager(agent.args, TASK, CUDA)
    for ours, theirs in zip(run(update, 8, 4), run(oracle.update, 8, 4), strict=True):
        assert {name: ours[f"losses/{name}"] for name in theirs} == pytest.approx(theirs, rel=1e-3)


@pytest.mark.parametrize("script", [sajrip_continuous, sajrip_gaussian_ablation])
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("recipe", ["paper", "tuned"])
def test_replays_equal_eager_updates(script, compile, recipe, capsys):
    plain, update = build(script, compile=compile, recipe=recipe)
    expected = run(update)
    graphed, update = build(script, compile=compile, recipe=recipe, cuda_graphs=True)
    torch.testing.assert_close(run(update), expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(graphed.target_parameters, plain.target_parameters, rtol=1e-4, atol=1e-5)
    assert "going on without" not in capsys.readouterr().err and update.replays[True, False]


def test_training_goes_on_after_a_failed_capture(capsys):
    expected = run(build()[1])
    agent, update = build(cuda_graphs=True)
    lower_q = agent.lower_q
    agent.lower_q = lambda s, a: lower_q(s, a) + 0 * s.sum().item()
    assert run(update) == expected and "going on without CUDA graphs" in capsys.readouterr().err


def test_a_change_to_a_tensor_on_the_host_takes_effect():
    agent, update = build(cuda_graphs=True)
    agent.alpha = torch.tensor(1.0)
    run(update, 6, 6, policy_frequency=1)
    agent.alpha.zero_()
    assert [log["losses/actor_loss"] for log in run(update, 4, 4, policy_frequency=1)] == [0] * 4


@pytest.mark.parametrize("variable", ["TORCH_ALLOW_TF32_CUBLAS_OVERRIDE", "NVIDIA_TF32_OVERRIDE"])
def test_the_environment_cannot_switch_tf32_on(variable):
    program = """
import torch
from sajrip_utils import devices
with devices.use(cuda=True) as device:
    x, w = torch.randn(26112, 400, device=device), torch.randn(400, 300, device=device)
    exact = x.double() @ w.double()
    assert (x @ w - exact).norm() < 1e-5 * exact.norm()
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=os.environ | {variable: "1"}).returncode == 0


@pytest.mark.parametrize("recipe", ["paper", "tuned"])
def test_the_exported_policy_runs_on_the_gpu(recipe, train):
    policy = move_to_device_pass(torch.export.load(train(cuda=True, recipe=recipe) / "policy.pt2"), "cuda").module()
    actions = policy(torch.zeros(5, 3, device=CUDA))
    assert actions.is_cuda and actions.shape == (5, 1) and actions.abs().max() <= 2


def test_batches_and_noise_differ_between_replays():
    agent, update = build(cuda_graphs=True)
    seen, noisy_copies = {}, agent.noisy_copies

    def spy(s_next):
        s, z = noisy_copies(s_next)
        seen.update(batch=s_next, eps=s - s_next[:, None], z=z)  # after capture, these are the graph's own buffers
        return s, z

    agent.noisy_copies = spy
    run(update, 5, 0, policy_frequency=1)
    before = {name: value.clone() for name, value in seen.items()}
    update(True, False)
    assert not any(torch.allclose(before[name], seen[name], atol=1e-5) for name in before)


def test_the_warm_start_ends_the_actor_keeps_its_frequency_and_capture_adds_no_updates():
    agent, update = build(cuda_graphs=True, log_alpha=0.0)
    logs = run(update, 60, 30, policy_frequency=3)
    optimizers = agent.q_optimizer, agent.actor_optimizer, agent.discriminator_optimizer
    assert [{int(state["step"]) for state in optimizer.state.values()} for optimizer in optimizers] == [{60}, {20}, {60}]
    has_q_term = [log["losses/actor_loss"] != log["losses/generator_loss"] for log in logs[2::3]]
    assert has_q_term == [False] * 10 + [True] * 10


def test_an_update_never_waits_for_the_device():
    _, update = build()
    update(True, False)
    torch.cuda.set_sync_debug_mode("error")
    try:
        logs = update(True, False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(value.is_cuda for value in logs.values())


def test_the_precision_rule_holds(train):
    saved = checkpoints.read(train(cuda=True, total_timesteps=2000, eval_frequency=2000, batch_size=256, tau=0.05, q_lr=1e-3))
    effect, errors = target_error.precision(saved, load_task(saved["args"]["env_id"]), CUDA)
    assert max(errors.values()) < effect


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_resuming_is_exact(train, cuda_graphs):
    flags = {"cuda": True, "cuda_graphs": cuda_graphs}
    train("halves", total_timesteps=20, **flags)
    assert_same_training(train("halves", total_timesteps=40, **flags), train("whole", total_timesteps=40, **flags))


def test_a_checkpoint_moves_between_devices(train):
    for total, cuda in ((8, True), (16, False), (24, True)):
        folder = train(total_timesteps=total, cuda=cuda)
    assert [int(row["step"]) for row in progress(folder)] == [4, 8, 12, 16, 20, 24]
    assert torch.load(folder / "checkpoint.pt", weights_only=True)["optimizers"]["q_optimizer"][0]["step"].device.type == "cpu"
