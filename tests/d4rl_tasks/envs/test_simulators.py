"""Our simulators against recordings of the original stack (d4rl 1.1, gym 0.23.1, MuJoCo 2.1.0)."""

import tempfile
import warnings
from pathlib import Path

import mujoco
import numpy as np
import pytest

from d4rl_tasks import UserError, make_env
from d4rl_tasks.data.catalog import CATALOG

GOLDEN = sorted(Path(__file__).with_name("golden").glob("*.npz"))
TOLERANCE = 1e-5
ONE_OF_EACH = list({(entry.family, entry.horizon): entry.id for entry in CATALOG.values()}.values())


def set_up(env, family, drawn):
    """Put back what the original's reset drew."""
    match family:
        case "pen":
            env.model.body("target").quat = drawn
        case "door":
            env.model.body("frame").pos = drawn
        case "hammer":
            env.model.body("nail_board").pos = drawn
        case "relocate":
            env.model.body("Object").pos, env.model.site("target").pos = drawn[:3], drawn[3:]
        case "antmaze":
            env.goal[:] = drawn


def replay(path):
    """The error of each recorded step, taken from its recorded state: observation, reward, and whether `done` agrees."""
    golden = dict(np.load(path))
    env_id = str(golden["env_id"])
    env = make_env(env_id)
    model, data = env.unwrapped.model, env.unwrapped.data
    errors = []
    for t, episode in enumerate(golden["episode"]):
        env.reset(seed=0)
        mujoco.mj_resetData(model, data)
        set_up(env.unwrapped, env_id.split("-")[0], golden["aux"][episode])
        start = np.flatnonzero(golden["episode"] == episode)[0]
        data.qpos = golden["init_qpos"][episode] if t == start else golden["qpos"][t - 1]
        data.qvel = golden["init_qvel"][episode] if t == start else golden["qvel"][t - 1]
        mujoco.mj_forward(model, data)
        observation, reward, terminated, _, _ = env.step(golden["actions"][t].astype(np.float64))
        errors.append((abs(observation - golden["observations"][t]).max(), abs(reward - golden["rewards"][t])))
        assert terminated == golden["dones"][t], f"step {t}"
    assert CATALOG[env_id].horizon == golden["max_episode_steps"]
    return np.array(errors)


def check_steps(path):
    errors = replay(path)
    if path.stem == "door":  # box contacts changed after MuJoCo 2.1
        assert np.median(errors, axis=0).max() < TOLERANCE
        assert (errors.max(axis=0) < [0.05, 2e-3]).all()
    else:
        assert errors.max() < TOLERANCE


@pytest.mark.parametrize("path", GOLDEN, ids=lambda path: path.stem)
def test_steps_match_the_original(path):
    check_steps(path)


@pytest.mark.parametrize("name", ["pen", "door"])
def test_expert_steps_reach_the_bonuses(name, real_data):
    check_steps(real_data / "expert_golden" / f"{name}.npz")


@pytest.mark.parametrize("name", ["hopper", "walker2d", "halfcheetah"])
def test_capsules_weigh_what_they_did(name):
    golden = np.load(Path(__file__).with_name("golden") / f"{name}.npz")
    model = make_env(f"{name}-medium-v0").unwrapped.model
    np.testing.assert_allclose(model.body_mass, golden["body_mass"], atol=1e-9)
    np.testing.assert_allclose(np.sort(model.body_inertia), np.sort(golden["body_inertia"]), atol=1e-9)


@pytest.mark.parametrize("name", ["hopper", "walker2d", "halfcheetah"])
def test_episodes_start_where_the_originals_did(name):
    original = np.load(Path(__file__).with_name("golden") / f"{name}.npz")["init_obs"]
    env = make_env(f"{name}-medium-v0")
    starts = np.array([env.reset(seed=seed)[0] for seed in range(20)])
    pose = slice(env.unwrapped.model.nq - 1)  # its noise is uniform, 0.1 at most
    np.testing.assert_allclose(starts[:, pose].mean(axis=0), original[:, pose].mean(axis=0), atol=0.12)


def test_catalog_has_every_id():
    assert len(GOLDEN) == 11
    assert sum(entry.url is not None for entry in CATALOG.values()) == 63
    assert sum(entry.in_paper for entry in CATALOG.values()) == 16


@pytest.mark.parametrize("env_id", ONE_OF_EACH)
def test_simulator_runs_an_episode_and_clips_actions(env_id):
    env, twin = make_env(env_id), make_env(env_id)
    env.reset(seed=1), twin.reset(seed=1)
    high = env.action_space.high
    clipped, exact = env.step(3 * high), twin.step(high)
    assert np.array_equal(clipped[0], exact[0])
    assert clipped[1] == exact[1]
    steps, terminated, truncated = 1, False, False
    while not (terminated or truncated):
        _, _, terminated, truncated, _ = env.step(0 * high)
        steps += 1
    assert terminated or steps == CATALOG[env_id].horizon


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "env_id", ["halfcheetah-medium-v2", "hammer-human-v1", "HalfCheetah-v4", "AntMaze_UMaze-v4", "FrankaKitchen-v1"]
)
def test_simulators_print_nothing_and_leave_no_file(env_id, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    env = make_env(env_id)
    env.reset(seed=0)
    env.step(env.action_space.high)
    assert (*capfd.readouterr(), *tmp_path.iterdir()) == ("", "")


def test_an_unstable_simulation_is_reported_without_a_log_file(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    env = make_env("hopper-medium-v2")
    env.reset(seed=0)
    env.unwrapped.data.qvel[0] = np.nan
    env.step(np.zeros(3))
    assert "unstable" in capfd.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_halfcheetah_does_not_rest_on_a_deprecated_attribute():
    reported, handler = [], mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(reported.append)
    with warnings.catch_warnings(action="error"):
        make_env("halfcheetah-medium-v2")
    mujoco.set_mju_user_warning(handler)
    assert reported == []


def test_dense_maze_pays_by_distance():
    env = make_env("maze2d-large-dense-v1")
    env.reset(seed=0)
    observation, reward, *_ = env.step(np.zeros(2))
    assert reward == pytest.approx(np.exp(-np.hypot(observation[0] - 7, observation[1] - 9)))


def test_unknown_id_gets_the_nearest():
    with pytest.raises(UserError, match="nearest known ids: hopper-medium-v0"):
        make_env("hoper-medium-v0")


def test_discrete_task_is_refused():
    with pytest.raises(UserError, match="discrete actions"):
        make_env("CartPole-v1")
