"""Reading datasets as users really save them, and refusing those that cannot be read rightly."""

import pickle
import sys

import gymnasium as gym
import h5py
import numpy as np
import pytest
from example_logs import altered, renamed, without
from helpers import result
from hypothesis import given
from hypothesis import strategies as st

from benchmark.baselines.synthetic import random_arrays
from d4rl_tasks import UserError, load_task
from d4rl_tasks.data import generate
from d4rl_tasks.data.arrays import Log
from d4rl_tasks.data.transitions import official_steps, to_transitions

ENV = "Pendulum-v1"  # 3 numbers in a state, 1 action within 2 of zero, 200 steps


@pytest.fixture
def clean():
    arrays = random_arrays(3, 1, rows=450)
    arrays["terminals"], arrays["timeouts"] = np.arange(450) == 29, np.isin(np.arange(450), [229, 429])
    return arrays


def kept_by_d4rl(terminals, timeouts, horizon):
    """The rows that d4rl.qlearning_dataset keeps, worked out a step at a time."""
    kept, age = [], 0
    for row in range(len(terminals) - 1):
        if timeouts[row] if timeouts is not None else age == horizon - 1:
            age = 0
        else:
            kept.append(row)
            age = 1 if terminals[row] else age + 1
    return kept


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(0, 6)), min_size=2, max_size=60), st.integers(2, 9), st.booleans())
def test_transitions_are_those_of_qlearning_dataset(draws, horizon, has_timeouts):
    terminals, timeouts = np.array(draws).T == 0
    rows = np.arange(len(draws), dtype=np.float32)
    flags = {"terminals": terminals} | ({"timeouts": timeouts} if has_timeouts else {})
    kept = np.array(kept_by_d4rl(terminals, timeouts if has_timeouts else None, horizon))
    if len(kept):
        log = Log(rows[:, None], -rows[:, None], 2 * rows, flags, next_observations=np.zeros((len(rows), 1)))
        s, a, r, s_next, done = to_transitions(official_steps(log, horizon))
        np.testing.assert_equal([s[:, 0], a[:, 0], r, s_next[:, 0], done], [kept, -kept, 2 * kept, kept + 1, terminals[kept]])


def test_timeouts_do_not_stop_the_bootstrap(clean, load):
    dropped = load(clean).transitions
    assert len(dropped.rewards) == 447 and np.flatnonzero(dropped.terminals).tolist() == [29]
    both = clean | {"next_observations": clean["observations"] + 1, "terminals": clean["terminals"] | clean["timeouts"]}
    kept = load(both).transitions
    assert len(kept.rewards) == 450 and np.flatnonzero(kept.terminals).tolist() == [29]


DIALECTS = {
    "float64": lambda d: {key: value.astype(np.float64) for key, value in d.items()},
    "big-endian": lambda d: {key: value.astype(">f4") for key, value in d.items()},
    "integer flags": lambda d: d | {key: d[key].astype(np.int64) for key in ("terminals", "timeouts")},
    "columns": lambda d: d | {key: d[key][:, None] for key in ("rewards", "terminals", "timeouts")},
    "1-D actions": lambda d: d | {"actions": d["actions"][:, 0]},
    "Fortran order": lambda d: d | {"observations": np.asfortranarray(d["observations"])},
    "extra keys": lambda d: d | {"infos/qpos": np.full(7, np.nan), "note": b"text"},
    "dones": lambda d: renamed(d, terminals="dones"),
    "Gymnasium's names": lambda d: renamed(d, terminals="terminations", timeouts="truncations"),
    "d3rlpy": lambda d: without(d, "timeouts") | {"episode_terminals": d["terminals"] | d["timeouts"]},
    "singular names": lambda d: renamed(d, observations="obs", actions="Action", rewards="reward", terminals="done"),
    "one env": lambda d: {key: value[:, None] for key, value in d.items()},
    "masks": lambda d: without(d, "terminals") | {"masks": 1.0 - d["terminals"]},
    "episode ids": lambda d: without(d, "timeouts") | {"episode_id": np.repeat([7, 3, 9, 2], [30, 200, 200, 20])},
    "episode starts": lambda d: without(d, "timeouts") | {"episode_starts": np.roll(d["terminals"] | d["timeouts"], 1)},
    "keys about other things": lambda d: d | {"episode_returns": np.ones(3), "next_actions": d["actions"], "states": [1]},
    "no timeouts": lambda d: without(d, "timeouts"),
}


@pytest.mark.parametrize("name", ["my données.hdf5", "my données.npz"])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialects_give_the_clean_files_transitions(dialect, name, clean, load):
    np.testing.assert_equal(load(DIALECTS[dialect](clean), name).transitions, load(clean).transitions)


def test_compressed_hdf5(clean, load):
    np.testing.assert_equal(load(clean, compression="gzip").transitions, load(clean).transitions)


def test_shuffled_rows_keep_their_own_next_states(clean, load):
    order = np.random.default_rng(0).permutation(450)
    arrays = without(clean, "timeouts") | {"next_observations": np.roll(clean["observations"], -1, axis=0)}
    task = load({key: value[order] for key, value in arrays.items()})
    np.testing.assert_equal(task.transitions.next_observations, arrays["next_observations"][order])
    assert task.transitions.terminals.sum() == 1 and task.data["episodic_return"] is None


def test_fewer_rows_than_a_batch(clean, train, tmp_path):
    np.savez(tmp_path / "few.npz", **{key: value[:4] for key, value in clean.items()})
    assert (train(dataset_path=tmp_path / "few.npz") / "result.json").exists()


def test_actions_just_past_the_bounds_are_clipped_and_counted(clean, load):
    task = load(altered(clean, "actions", [3, 4], [[2.2], [-2.01]]))
    assert task.transitions.actions[3:5, 0].tolist() == [2, -2] and task.data["clipped_actions"] == 2


def test_without_a_simulator_the_bounds_come_from_the_data(clean, load):
    task = load(clean | {"actions": clean["actions"] * [5, 1] + [0, 9]}, env_id="none")
    assert task.simulator is None
    np.testing.assert_allclose([task.spaces.action_low, task.spaces.action_high], [[-5, 8], [5, 10]], atol=0.1)


class Lopsided(gym.Env):
    observation_space = gym.spaces.Dict(a=gym.spaces.Box(-1, 1, (2,)), b=gym.spaces.Box(-1, 1, (1,)))
    action_space = gym.spaces.Box(np.float32([0, -5]), np.float32([1, -2]))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), float(self.action_space.contains(action)), False, False, {}


def test_any_gymnasium_env_with_box_actions(clean, train, tmp_path, monkeypatch):
    monkeypatch.setitem(gym.registry, "Lopsided-v0", gym.envs.registration.EnvSpec("Lopsided-v0", Lopsided, max_episode_steps=9))
    np.savez(tmp_path / "data.npz", **clean | {"actions": clean["actions"] * [0.5, 1.5] + [0.5, -3.5]})
    summary = result(train(env_id="Lopsided-v0", dataset_path=tmp_path / "data.npz"))
    assert (summary["episodic_return"], summary["normalized_score"]) == (9, None)


FAULTS = {
    "'observations' row 17 holds nan": lambda d: altered(d, "observations", 17, np.nan),
    "'rewards' row 3 holds inf": lambda d: altered(d, "rewards", 3, 1e300),
    "'terminals' row 5 holds 0.5": lambda d: altered(d, "terminals", 5, 0.5),
    "'rewards' has 449 rows": lambda d: d | {"rewards": d["rewards"][1:]},
    "'observations' has 2 columns": lambda d: d | {"observations": d["observations"][:, :2]},
    "'observations' has shape": lambda d: d | {"observations": d["observations"][:, :, None]},
    "'actions' row .* other units": lambda d: d | {"actions": d["actions"] * 57},
    "int64: discrete": lambda d: d | {"actions": (d["actions"] > 0).astype(np.int64)},
    "'discrete_action' is set": lambda d: d | {"discrete_action": True},
    r"no 'rewards'.* observations \(450, 3\), actions \(450, 1\), gain \(450,\)": lambda d: renamed(d, rewards="gain"),
    r"'is_last' \(450,\) seems to say how steps follow": lambda d: d | {"is_last": d["timeouts"]},
    "'state_tp1' .* Save it as 'next_observations'": lambda d: d | {"state_tp1": d["observations"]},
    "'episode_lengths'": lambda d: without(d, "timeouts") | {"episode_lengths": [30, 200, 200, 20]},
    "has no rows": lambda d: {key: value[:0] for key, value in d.items()},
    "'rewards' holds pickled": lambda d: d | {"rewards": d["rewards"].astype(object)},
}


@pytest.mark.parametrize("message", FAULTS)
def test_faults_are_named(message, clean, load):
    with pytest.raises(UserError, match=rf"data\.npz: .*{message}"):
        load(FAULTS[message](clean), "data.npz")


def test_unknown_episode_ends_are_refused(clean, load):
    with pytest.raises(UserError, match="cannot tell where episodes end"):
        load(without(clean, "timeouts"), env_id="none")


@pytest.mark.parametrize("name", ["data.hdf5", "data.npz"])
def test_files_that_are_not_whole_datasets(name, clean, load, tmp_path):
    load(clean, name)
    path = tmp_path / name
    for contents in (b"", path.read_bytes()[:3000], b"<html>404</html>", pickle.dumps(clean)):
        path.write_bytes(contents)
        with pytest.raises(UserError, match=rf"{name}: .*(empty|truncated|not a complete)"):
            load_task(ENV, path)


def test_a_file_too_large_for_memory_is_refused_from_its_header(clean, tmp_path):
    with h5py.File(tmp_path / "huge.hdf5", "w") as file:
        for key, value in clean.items():
            file.create_dataset(key, (10**13, *value.shape[1:]), value.dtype, chunks=True)
    with pytest.raises(UserError, match="GB to load"):
        load_task(ENV, tmp_path / "huge.hdf5")


def test_ids_that_cannot_be_trained_on():
    for env_id, message in [
        ("hoper-medium-v0", "nearest known ids: hopper-medium-v0"),
        ("CartPole-v1", "discrete"),
        (ENV, "--dataset-path"),
    ]:
        with pytest.raises(UserError, match=message):
            load_task(env_id)


def test_missing_extras_say_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "d4rl", None)
    monkeypatch.setitem(sys.modules, "minari", None)
    with pytest.raises(UserError, match=r"d4rl==1\.1"):
        load_task("hopper-medium-v0", use_original_d4rl=True)
    with pytest.raises(UserError, match="pip install 'minari"):
        load_task("D4RL/door/human-v2")


def test_generated_maze_data_has_the_official_files_action_statistics():
    arrays = generate.wander("umaze", 30_000, seed=0)
    size = np.abs(arrays["actions"])
    assert (size == 1).mean() == pytest.approx(0.32, abs=0.02) and size.mean() == pytest.approx(0.654, abs=0.02)
    assert not arrays["terminals"].any() and arrays["timeouts"].any()


@pytest.mark.parametrize(
    ("env_id", "name", "mean_return"),
    [(ENV, "pendulum_v1.1.0.h5", -180), ("door-human-v0", "door-human-demos.hdf5", 794)],
)
def test_real_files_have_their_published_returns(env_id, name, mean_return, real_data):
    assert load_task(env_id, real_data / "other" / name).data["episodic_return"] == pytest.approx(mean_return, abs=1)


def test_no_real_file_is_refused_or_cut(real_data):
    for path in (real_data / "d4rl").glob("*.hdf5"):
        with h5py.File(path) as file:
            np.testing.assert_equal(load_task("none", path).transitions.next_observations, file["next_observations"][()])
    assert load_task("maze2d-umaze-v1", real_data / "other" / "maze2d-umaze-no-timeouts.hdf5").data["rows"] == 9999
