"""Rows that are not data are dropped or refused, and rows that only look odd are kept."""

import gymnasium as gym
import numpy as np
import pytest
from example_logs import altered, pendulum, plant, rows_of, without

from d4rl_tasks import UserError


@pytest.mark.parametrize("keys", [(), ("next_observations",)])
@pytest.mark.parametrize("rows", [100, 130])
def test_a_buffers_unwritten_end(keys, rows, load):
    written = rows_of(without(plant([100, 100]), *keys), slice(rows))
    task = load({key: np.concatenate([value, np.zeros_like(value)]) for key, value in written.items()}, env_id="none")
    np.testing.assert_equal(task.transitions, load(written, env_id="none").transitions)
    assert task.data["dropped_rows"] == {"unwritten": rows}


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("observations", 0, "all-zero"),
        ("observations", -9999, "sentinel"),
        ("actions", 1e20, "sentinel"),
        ("actions", -9999, "sentinel"),
    ],
)
def test_a_lost_row_is_dropped_and_not_bridged(key, value, cause, load):
    clean, task = load(pendulum(), env_id="none"), load(altered(pendulum(), key, 50, value), env_id="none")
    np.testing.assert_equal(list(task.transitions), [np.delete(array, [49, 50], axis=0) for array in clean.transitions])
    assert task.spaces == clean.spaces and task.data["dropped_rows"] == {cause: 1}


@pytest.mark.parametrize(
    ("key", "rows", "value"),
    [("rewards", 50, -9999), ("observations", 50, 65535), ("actions", 50, 3e5), ("observations", slice(50, 90), 0)],
)
def test_doubtful_rows_are_refused_with_a_way_on(key, rows, value, load):
    arrays = altered(pendulum(), key, rows, value)
    with pytest.raises(UserError, match=f"'{key}' row 50.*as_is"):
        load(arrays, env_id="none")
    assert load(arrays | {"as_is": True}, env_id="none").data["rows"] == 1194


def test_penalties_and_large_readings_are_data(load):
    arrays = altered(altered(pendulum(), "rewards", [7, 50], [-5000, -9999]), "terminals", 50, 1)
    arrays["observations"] = np.round(arrays["observations"] * 999)
    task = load(arrays, env_id="none")
    assert task.data["rows"] == 1194 and task.transitions.rewards[[7, 50]].tolist() == [-5000, -9999]


@pytest.mark.parametrize("inertia", [0, 0.7], ids=["switched off", "running down"])
def test_a_machine_at_rest_is_data(inertia, load):
    rng, state, steps = np.random.default_rng(0), np.zeros(3), []
    for t in range(630):
        action = rng.uniform(0.9, 1.1) if t % 100 in range(30, 90) else 0.0
        steps.append((state, action, -state.sum(), False, False))
        state = np.round(inertia * state + action * np.array([1, 2, 3]), 2) * (action > 0 or state[0] > 0.05)
    arrays = dict(zip(("obs", "action", "reward", "terminals", "timeouts"), map(np.array, zip(*steps, strict=True)), strict=True))
    assert load(arrays, env_id="none").data["rows"] == 629


@pytest.fixture(scope="module")
def vector_log():
    """Two envs under Gymnasium's own autoreset. Steps 30, 61 and 92 are the resets."""
    envs, steps = gym.make_vec("Pendulum-v1", 2, vectorization_mode="sync", max_episode_steps=30), []
    state, _ = envs.reset(seed=0)
    for action in np.random.default_rng(0).uniform(-2, 2, (100, 2, 1)):
        steps.append((state, action, *envs.step(action)[:4]))
        state = steps[-1][2]
    keys = ("obs", "action", "next_obs", "reward", "terminated", "truncated")
    return dict(zip(keys, map(np.array, zip(*steps, strict=True)), strict=True))


@pytest.mark.parametrize("keys", [(), ("next_obs",)])
@pytest.mark.parametrize("scale", [1, 0], ids=["dense rewards", "no rewards"])
def test_autoreset_steps_are_no_transitions(keys, scale, vector_log, load):
    task = load(without(vector_log, *keys) | {"reward": scale * vector_log["reward"]})
    gone = [29, 30, 60, 61, 91, 92, 99] if keys else [30, 61, 92]
    np.testing.assert_equal(task.transitions.next_observations, np.delete(vector_log["next_obs"], gone, axis=0).reshape(-1, 3))
    assert task.data["dropped_rows"] == {"autoreset": 6}


def test_autoreset_steps_are_found_in_shuffled_rows(vector_log, load):
    flat = {key: value.reshape(200, -1) for key, value in vector_log.items()}
    rewards = load(rows_of(flat, np.random.default_rng(0).permutation(200))).transitions.rewards
    assert len(rewards) == 194 and rewards.all()


def test_an_unpaid_step_after_a_mark_in_one_long_run_is_data(load):
    arrays = plant([300]) | {"rewards": np.zeros(300), "timeouts": np.arange(300) % 50 == 49}
    assert load(arrays, env_id="none").data["rows"] == 300
