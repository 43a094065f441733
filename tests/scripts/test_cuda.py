"""Tests that need a GPU. `bash benchmark/gpu_check.sh` runs them and the speed benchmark."""

import pytest
import torch
from helpers import assert_same_training, progress

import sajrip_continuous
import sajrip_gaussian_ablation
from benchmark import target_error
from benchmark.baselines.eager import Eager
from benchmark.baselines.synthetic import random_task
from d4rl_tasks import load_task
from sajrip_utils import checkpoints

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
CUDA = torch.device("cuda")
TASK = random_task(11, 3, rows=5000)


def build(script=sajrip_continuous, **changes):
    torch.compiler.reset()
    torch.manual_seed(0)
    agent = script.Agent(script.Args(**{"batch_size": 64, "num_smooth_states": 10, "compile": False} | changes), TASK, CUDA)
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
def test_replays_equal_eager_updates(script, compile):
    plain, update = build(script, compile=compile)
    expected = run(update)
    graphed, update = build(script, compile=compile, cuda_graphs=True)
    torch.testing.assert_close(run(update), expected, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(graphed.target_parameters, plain.target_parameters, rtol=1e-4, atol=1e-5)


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
