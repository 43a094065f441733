"""The hand's corrected rewards against those of Rajeswaran et al. (2018), worked out here from positions."""

import gymnasium as gym
import numpy as np
import pytest
from numpy.linalg import norm

from benchmark.rebuild_dataset import load_policy
from d4rl_tasks import make_env
from d4rl_tasks.data import generate, minari_source
from d4rl_tasks.envs.simulators import corrected, register_robotics

register_robotics()


def hammer_reward(observation, data):
    palm, hammer, nail, head = observation[33:36], observation[36:39], observation[42:45], data.site("tool").xpos
    to_go = norm(nail - data.site("nail_goal").xpos)
    costs = 0.1 * norm(palm - hammer) + norm(head - nail) + 10 * to_go + 0.01 * norm(data.qvel)
    return 2 * (min(hammer[2], head[2]) > 0.04) + 25 * (to_go < 0.02) + 75 * (to_go < 0.01) - costs


def relocate_reward(observation, data):
    palm_to_ball, palm_to_target, to_go = norm(observation[30:].reshape(3, 3), axis=1)
    lifted = data.body("Object").xpos[2] > 0.04
    return lifted * (1 - (palm_to_target + to_go) / 2) + 10 * (to_go < 0.1) + 20 * (to_go < 0.05) - 0.1 * palm_to_ball


def from_minari(family):
    return minari_source.make_env(gym.spec(f"AdroitHand{family.title()}-v1").to_json())


@pytest.mark.parametrize("build", [lambda family: make_env(f"{family}-human-v1"), from_minari], ids=["d4rl", "minari"])
@pytest.mark.parametrize(("family", "formula", "bonus"), [("hammer", hammer_reward, 90), ("relocate", relocate_reward, 29)])
def test_rewards_on_the_way_and_at_the_goal(build, family, formula, bonus):
    env, rng = build(family), np.random.default_rng(0)
    data = env.unwrapped.data
    env.reset(seed=0)
    for t in range(11):
        if t == 10 and family == "hammer":
            data.joint("nail_dir").qpos = 0.085
        elif t == 10:
            data.qpos[30:33] += data.site("target").xpos - data.body("Object").xpos
        observation, reward, *_ = env.step(rng.uniform(-1, 1, env.action_space.shape))
        assert reward == pytest.approx(formula(observation, data), abs=1e-9)
    assert reward > bonus


@pytest.mark.parametrize("env_id", ["AdroitHandHammerSparse-v1", "AdroitHandPen-v1", "Pendulum-v1"])
def test_other_rewards_stay(env_id):
    env = gym.make(env_id)
    assert corrected(env) is env


def test_the_relocate_expert_succeeds(real_data):
    policy = load_policy(real_data / "policies" / "relocate-expert.npz")
    returns = generate.roll_out("relocate-expert-v1", policy, rows=1000, seed=0)["rewards"].reshape(5, 200).sum(axis=1)
    assert np.median(returns) == pytest.approx(4234, rel=0.15)  # D4RL's reference
