"""The agent learns, on one-step problems whose best actions are known."""

import numpy as np
import pytest
import torch
from helpers import CPU

import sajrip_gaussian_ablation
from d4rl_tasks import Spaces, Task
from d4rl_tasks.data.transitions import Transitions
from sajrip_continuous import Agent, Args

ROWS = 4000
RNG = np.random.default_rng(0)
STATES, UNIFORM, NOISE = RNG.uniform(-1, 1, (ROWS, 2)), RNG.uniform(-1, 1, ROWS), RNG.normal(size=(2, ROWS))
TWO_MODES = 0.7 * np.sign(UNIFORM) + 0.05 * NOISE[0]
SMALL = {"hidden_sizes": (32, 32), "batch_size": 64, "num_smooth_states": 0, "q_lr": 3e-3, "tau": 0.05}
PAPER = SMALL | {"recipe": "paper", "policy_lr": 1e-3, "discriminator_lr": 3e-3, "policy_frequency": 1}
TUNED = SMALL | {"recipe": "tuned", "policy_lr": 3e-3}


def trained(actions, rewards, updates, cls=Agent, states=STATES, **flags):
    columns = (states, actions[:, None], rewards, states, np.ones(ROWS))
    task = Task("none", Transitions(*map(np.float32, columns)), Spaces(2, [-1.0], [1.0]), None, None, {})
    torch.manual_seed(0)
    agent = cls(Args(gamma=0.0, **flags), task, CPU)
    for step in range(1, updates + 1):
        agent.update(True, step <= updates // 2)
        if step % 25 == 0 and agent.args.adaptive_q:
            agent.weigh_critics(step <= updates // 2)
    return agent


def acted(network):
    return network(torch.tensor(STATES[:500], dtype=torch.float32)).detach().numpy()[:, 0]


def test_the_q_term_leads_the_actor_to_the_best_action():
    agent = trained(UNIFORM, -((UNIFORM - STATES[:, 0] / 2) ** 2), 400, **PAPER, log_alpha=-5.0)
    assert np.abs(acted(agent.actor) - STATES[:500, 0] / 2).mean() < 0.1


def test_the_gan_term_leads_the_actor_to_the_logged_actions():
    agent = trained(STATES[:, 0] / 2 + 0.1 * NOISE[0], np.zeros(ROWS), 400, **PAPER)
    assert np.abs(acted(agent.actor) - STATES[:500, 0] / 2).mean() < 0.15


@pytest.mark.parametrize("cls", [Agent, sajrip_gaussian_ablation.Agent])
def test_the_tuned_recipe_improves_on_a_log_that_explores(cls):
    agent = trained(UNIFORM, -((UNIFORM - STATES[:, 0] / 2) ** 2), 500, cls, **TUNED)
    assert agent.policy.trusts_critics
    assert np.abs(acted(agent.policy) - STATES[:500, 0] / 2).mean() < 0.15  # the log's own actions are 0.54 away
    s, a = agent.probe(256, 64)
    assert np.corrcoef(s[:, 0, 0], a.detach().mean(dim=(1, 2)))[0, 1] > 0.9  # the actor itself has moved, and the right way


@pytest.mark.parametrize(
    ("rewards", "agree"),
    [(np.ones(ROWS), False), (1.0 * (TWO_MODES > 0), True), (-np.abs(TWO_MODES), True)],
    ids=["the modes are alike", "one is better", "the reward rises toward the obstacle"],
)
def test_of_two_modes_the_tuned_policy_takes_one_and_never_their_mean(rewards, agree):
    agent = trained(TWO_MODES, rewards, 800, **TUNED)
    assert agent.policy.trusts_critics == agree
    actions = acted(agent.policy)
    assert np.abs(actions).min() > 0.3
    assert actions.min() > 0 or len(set(rewards)) != 2
    assert np.array_equal(actions, acted(agent.policy))


def test_the_energy_score_by_hand():
    agent = trained(UNIFORM, UNIFORM, 0, **TUNED)
    agent.actor.forward = lambda s: torch.tensor([[[0.0], [0.5]], [[1.0], [0.25]]])
    score = agent.energy_score(torch.zeros(2, 2), torch.tensor([[-1.0], [0.375]]), improve=False)
    assert score.item() == pytest.approx(((1 + 2 - 1) / 2 + (0.125 + 0.125 - 0.25) / 2) / 2)


def test_agreement_is_the_critics_correlation_over_actions():
    agent = trained(UNIFORM, UNIFORM, 0, **TUNED)
    s, a = agent.probe(256, 10)
    pairs = zip(agent.qf1(s, a).detach()[..., 0], agent.qf2(s, a).detach()[..., 0], strict=True)
    assert agent.critic_agreement().item() == pytest.approx(np.mean([np.corrcoef(*pair)[0, 1] for pair in pairs]), abs=1e-3)


def test_critics_that_agree_on_constant_rewards_are_not_followed():
    agent = trained(UNIFORM, np.full(ROWS, 3.0), 0, **TUNED)
    agent.qf2.load_state_dict(agent.qf1.state_dict())
    for _ in range(20):
        agent.weigh_critics(warm_start=False)
    assert agent.q_step == 0 and not agent.policy.trusts_critics


def test_critics_that_agree_on_a_log_without_noise_are_not_followed():
    """The action is a function of the state, so the log cannot show what another action would have done."""
    agent = trained(STATES[:, 0] / 2, STATES[:, 0], 600, **TUNED)
    agent.qf2.load_state_dict(agent.qf1.state_dict())
    for _ in range(20):
        agent.weigh_critics(warm_start=False)
    assert agent.q_step == 0 and not agent.policy.trusts_critics
    assert np.abs(acted(agent.policy) - STATES[:500, 0] / 2).mean() < 0.02


@pytest.mark.parametrize(("trusts", "expected"), [(True, (0.56 + 0.57 + 0.58) / 3), (False, -0.5)])
def test_the_acting_rule_by_hand(trusts, expected):
    """Q rises with the action. 0.99 is a stray, the better mode is near 0.57, and the densest holds the action at z = 0."""
    policy = trained(UNIFORM, UNIFORM, 0, **TUNED).policy
    policy.actor.forward = lambda *_: torch.tensor([[-0.5, -0.49, -0.51, -0.52, -0.47, 0.55, 0.56, 0.57, 0.58, 0.99]])[..., None]
    policy.qf1.forward = lambda _, a: a
    policy.trusts_critics.fill_(trusts)
    assert policy.choose(torch.zeros(1, 10, 2)).item() == pytest.approx(expected)
