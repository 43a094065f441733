"""The script's mathematics, against the plain eager version and against calculations by hand."""

import ast
import dataclasses
import math

import numpy as np
import pytest
import torch
from helpers import CPU, ROOT
from hypothesis import given
from hypothesis import strategies as st

import sajrip_gaussian_ablation
from benchmark.baselines.eager import Eager
from benchmark.baselines.synthetic import random_task
from d4rl_tasks import Spaces
from sajrip_continuous import Actor, Agent, Args, Policy, speed_up
from sajrip_utils import checkpoints, export, speed
from sajrip_utils.units import Units

TASK = dataclasses.replace(random_task(5, 2, rows=300), spaces=Spaces(5, [-1.0, 0.0], [1.0, 3.0]))
TASK.transitions.terminals[::3] = 1
NETWORKS = ("actor", "qf1", "qf2", "discriminator", "actor_target", "qf1_target", "qf2_target")
SMALL = {"batch_size": 32, "num_smooth_states": 9, "sigma_bellman": 0.3, "sigma_joint": 0.2, "compile": False}


def build(cls=Agent, **changes):
    torch.manual_seed(0)
    return cls(Args(**SMALL | changes), TASK, CPU)


def weights(agent, name):
    return torch.nn.utils.parameters_to_vector(getattr(agent, name).parameters()).detach().clone()


def run(update, updates=8, warm_start_steps=4, policy_frequency=2):
    torch.manual_seed(1)
    return [update(step % policy_frequency == 0, step <= warm_start_steps) for step in range(1, updates + 1)]


def test_defaults_are_table_2():
    paper = {"batch_size": 512, "gamma": 0.99, "tau": 0.005, "lmbda": 0.75, "q_lr": 3e-4, "policy_lr": 2e-4}
    paper |= {"discriminator_lr": 2e-4, "policy_frequency": 2, "num_smooth_states": 50, "num_action_samples": 1}
    paper |= {"sigma_bellman": 3e-4, "sigma_joint": 3e-4, "warm_start_steps": 40_000, "total_timesteps": 10**6}
    paper |= {"matching": "joint", "mirrored_noise": False, "eval_frequency": 1000, "eval_episodes": 10, "log_alpha": 4}
    assert paper.items() <= vars(Args()).items()
    ids = ("pen-expert-v0", "door-human-v0", "D4RL/door/human-v2", "pendulum-random-generated", "maze2d-umaze-v1")
    assert [Args(env_id=env_id, recipe="paper").log_alpha for env_id in ids] == [8, 8, 8, 4, 4]
    assert Args(env_id="pen-expert-v0", log_alpha=0).log_alpha == 0
    assert [Actor(Spaces(dim, [-1.0], [1.0])).noise_dim for dim in (1, 4, 11, 45)] == [1, 2, 5, 10]


@pytest.mark.parametrize("changes", [{}, {"num_smooth_states": 0}, {"num_action_samples": 3}, {"batch_size": 700}])
def test_target_equals_the_oracles(changes):
    agent, oracle = build(bfloat16_offsets=False, **changes), build(Eager, **changes)
    speed_up(agent)
    _, _, r, s_next, done = (column[agent.sample_rows()] for column in agent.dataset)
    torch.manual_seed(1)
    with torch.no_grad():
        ours = r + 0.99 * (1 - done) * agent.smoothed_value(*agent.noisy_copies(s_next))
    torch.manual_seed(1)
    torch.testing.assert_close(ours, oracle.target(r, s_next, done), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"log_alpha": -3.0},
        {"matching": "conditional"},
        {"num_smooth_states": 0, "sigma_joint": 0.0},
        {"num_action_samples": 2},
        {"compile": speed.should_compile(None, CPU, 10**6, 512, 51)},  # as on a long run, where there is a compiler
    ],
)
def test_losses_and_parameters_equal_the_oracles_during_and_after_the_warm_start(changes):
    changes = {"tau": 0.2, "bfloat16_offsets": False} | changes
    agent, oracle, start = build(**changes), build(Eager, **changes), build(**changes)
    for ours, theirs in zip(run(speed_up(agent)), run(oracle.update), strict=True):
        assert ("losses/actor_loss" in ours) == ("actor_loss" in theirs)
        for name, loss in theirs.items():
            assert ours[f"losses/{name}"].item() == pytest.approx(loss.item(), rel=1e-4)
    for name in NETWORKS:  # Adam magnifies rounding in gradients near 0, so the error is set against the whole movement
        moved = (weights(oracle, name) - weights(start, name)).norm()
        assert (weights(agent, name) - weights(oracle, name)).norm() < 2e-3 * moved, name


def test_terminals_stop_the_bootstrap():
    def critic_loss(done):
        agent = build(batch_size=4)
        agent.dataset[2], agent.dataset[4] = torch.full((300,), 2.0), torch.full((300,), done)
        for net, value in ((agent.qf1, 0), (agent.qf2, 0), (agent.qf1_target, 10), (agent.qf2_target, 30)):
            net.fc3.weight.data.zero_()
            net.fc3.bias.data.fill_(value)
        return agent.update(False, False)["losses/qf_loss"].item()

    assert critic_loss(done=1.0) == pytest.approx(2 * 2**2)
    assert critic_loss(done=0.0) == pytest.approx(2 * (2 + 0.99 * (0.75 * 10 + 0.25 * 30)) ** 2)


@pytest.mark.parametrize(
    "change",
    [
        *({"matching": "conditional"}, {"num_smooth_states": 0}, {"num_action_samples": 2}, {"sigma_bellman": 0.0}),
        *({"sigma_joint": 0.0}, {"log_alpha": 0.0}, {"mirrored_noise": True}, {"gamma": 0.9}, {"tau": 0.1}, {"lmbda": 0.5}),
        *({"q_lr": 1e-3}, {"policy_lr": 1e-3}, {"discriminator_lr": 1e-3}, {"batch_size": 8}, {"seed": 1}),
        *({"policy_frequency": 3}, {"warm_start_steps": 6}),
    ],
    ids=lambda change: next(iter(change)),
)
def test_each_flag_changes_the_run(change, train, monkeypatch):
    monkeypatch.setattr(export, "export_policy", lambda *_: None)
    runs = train("a", eval_frequency=12), train("b", eval_frequency=12, **change)
    first, second = (checkpoints.read(folder)["networks"]["actor"]["net.fc2.weight"] for folder in runs)
    assert not torch.equal(first, second)


def test_acting_takes_the_best_of_ten_by_the_first_critic():
    policy, states, seen = Policy(Units(TASK.spaces, False), Args()), torch.randn(6, 5), []
    policy.actor.register_forward_hook(lambda _, __, actions: seen.append(actions))
    chosen = policy(states)
    assert seen[0].shape == (6, 10, 2)
    for state, candidates, action in zip(states, seen[0], chosen, strict=True):
        assert len(candidates.unique(dim=0)) == 10
        assert torch.equal(action, max(candidates, key=lambda a: policy.qf1(state, a).item()))


@given(st.floats(-50, 50), st.floats(0, 50), st.sampled_from([Actor, sajrip_gaussian_ablation.Actor]))
def test_actions_span_their_bounds(low, width, cls):
    actor, s = cls(Spaces(3, [low, -1.0], [low + width, 1.0])), torch.zeros(4, 3)
    for bias, bound in ((-100, low), (100, low + width)):
        actor.net.fc3.bias.data[0] = bias
        assert actor(s)[:, 0].tolist() == pytest.approx([bound] * 4, abs=1e-4)


def test_mirrored_noise_comes_in_pairs_and_is_unbiased():
    agent = build(mirrored_noise=True, num_smooth_states=4, num_action_samples=2)
    s_next = torch.randn(1, 5).expand(3000, -1)
    s, z = agent.noisy_copies(s_next)
    torch.testing.assert_close(s[:, :4] + s[:, 4:], 2 * s_next[:, None].expand(-1, 4, -1))
    assert torch.equal(z[:, :4], -z[:, 4:])
    assert (s - s_next[:, None]).std().item() == pytest.approx(0.3, rel=0.02)
    with torch.no_grad():
        pairs = agent.smoothed_value(s, z)
        plain = agent.smoothed_value(s_next[:, None] + 0.3 * torch.randn_like(s), torch.randn_like(z))
    assert abs(pairs.mean() - plain.mean()) < 4 * math.sqrt((pairs.var() + plain.var()) / 3000)
    assert pairs.std() < plain.std()


def test_action_spread_is_zero_for_an_actor_that_ignores_its_noise():
    agent = build()
    assert agent.action_spread() > 1e-3
    agent.actor.net.fc1.weight.data[:, 5:] = 0
    assert agent.action_spread() < 1e-6


def test_gaussian_actor_is_a_squashed_gaussian_with_a_clamped_scale():
    actor = sajrip_gaussian_ablation.Actor(TASK.spaces)
    actor.net.fc3.weight.data.zero_()
    actor.net.fc3.bias.data[:] = torch.tensor([0.3, -0.2, -1.0, 5.0])
    z = np.array([[0.5, 0.1], [-1.0, -0.05]], np.float32)
    expected = np.tanh([0.3, -0.2] + np.exp([-1.0, 2.0]) * z) * [1, 1.5] + [0, 1.5]
    actions = actor(torch.randn(2, 5), torch.from_numpy(z))
    np.testing.assert_allclose(actions.detach(), expected, atol=1e-6)
    actions.sum().backward()
    assert actor.net.fc3.bias.grad[:3].all()  # reparameterised: the gradient reaches the mean and the scale


def test_the_ablation_differs_only_in_its_actor_defaults_and_docstring():
    def rest(name):
        text = (ROOT / name).read_text()
        body, lines = ast.parse(text).body, text.splitlines()
        actor = next(node for node in body if getattr(node, "name", "") == "Actor")
        lines = lines[body[0].end_lineno : actor.lineno - 1] + lines[actor.end_lineno :]
        return [line.split("=")[0] if line.startswith(("    num_smooth_states:", "    sigma_joint:")) else line for line in lines]

    assert rest("sajrip_continuous.py") == rest("sajrip_gaussian_ablation.py")
    assert (sajrip_gaussian_ablation.Args().num_smooth_states, sajrip_gaussian_ablation.Args().sigma_joint) == (0, 0)
