"""Episode ends, as each tool flags them."""

import h5py
import numpy as np
import pytest
from example_logs import plant, renamed, without
from hypothesis import given
from hypothesis import strategies as st

from d4rl_tasks import load_task
from d4rl_tasks.data import cache, generate
from d4rl_tasks.data.arrays import read_log
from d4rl_tasks.data.catalog import CATALOG
from d4rl_tasks.data.stored import in_memory
from d4rl_tasks.data.transitions import to_transitions, user_steps


def read(horizon=None, next_states=False, **flags):
    """The rows that are kept, and the terminals among them, of a log whose flags are strings such as "0010"."""
    flags = {key: np.array(list(value), int) for key, value in flags.items()}
    rows = np.arange(1.0, len(next(iter(flags.values()))) + 1)
    arrays = {"obs": rows, "action": rows, "reward": rows} | ({"next_obs": rows + 1} if next_states else {})
    transitions = to_transitions(user_steps(read_log(in_memory(arrays | flags)), horizon))
    kept = transitions.rewards.astype(int) - 1
    return kept.tolist(), kept[transitions.terminals == 1].tolist()


@pytest.mark.parametrize(
    ("log", "kept", "terminals"),
    [
        ({"terminated": "01001", "truncated": "01000"}, [0, 1, 2, 3, 4], [1, 4]),
        ({"terminals": "010000", "timeouts": "010100"}, [0, 1, 2, 4], [1]),
        ({"terminals": "010101", "timeouts": "010100"}, [0, 2, 4, 5], [5]),
        ({"dones": "010100", "timeouts": "010000"}, [0, 2, 3, 4], [3]),
        ({"done": "0010100", "horizon": 3}, [0, 1, 3, 4, 5], [4]),
        ({"done": "0010100", "horizon": 3, "next_states": True}, list(range(7)), [4]),
        ({"terminated": "0010100", "horizon": 3}, [0, 1, 2, 3, 4, 5], [2, 4]),
        ({"terminated": "010000", "dones": "010100", "truncated": "000000"}, [0, 1, 2, 4], [1]),
        ({"terminals": "0110000", "episode_terminals": "0010010"}, [0, 1, 2, 3, 4], [2]),
        ({"terminals": "000101", "masks": "100111", "next_states": True}, list(range(6)), [1, 2]),
        ({"terminals": "000101", "masks": "100111"}, [0, 1, 2, 4], [1, 2]),
        ({"terminals": "111"}, [0, 1, 2], [0, 1, 2]),
        ({"terminals": "0000", "timeouts": "1000", "truncated": "0010"}, [1], []),
    ],
)
def test_flags_mean_what_their_tools_mean(log, kept, terminals):
    assert read(**log) == (kept, terminals)


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=3, max_size=18), st.integers(1, 3))
def test_each_env_is_paired_with_itself(draws, envs):
    steps = len(draws) // envs
    terminated, truncated = np.array(draws[: steps * envs]).T.reshape(2, steps, envs)
    labels = 1.0 + np.arange(steps)[:, None] + 100 * np.arange(envs)
    expected = {
        (labels[t, e], None if terminated[t, e] else labels[t + 1, e])
        for t, e in np.ndindex(steps, envs)
        if terminated[t, e] or (t + 1 < steps and not truncated[t, e])
    }
    arrays = {"obs": labels[..., None], "act": labels[..., None], "rew": labels, "terminated": terminated, "truncated": truncated}
    if expected:
        s, _, _, s_next, done = to_transitions(user_steps(read_log(in_memory(arrays)), None))
        assert {(a, None if d else b) for a, b, d in zip(s[:, 0], s_next[:, 0], done, strict=True)} == expected


def test_interleaved_rows_with_next_states_are_counted_env_by_env():
    arrays = renamed(without(plant([20] * 6), "terminals"), timeouts="dones")
    mixed = {key: np.stack(np.split(value, 2), axis=1).reshape(value.shape) for key, value in arrays.items()}
    assert not user_steps(read_log(in_memory(mixed)), 20).ends.terminals.any()
    assert user_steps(read_log(in_memory(mixed)), 21).ends.terminals.sum() == 6


def test_d3rlpy_2s_dump(tmp_path):
    with h5py.File(tmp_path / "dump.h5", "w") as file:
        file["num_episodes"] = 11
        for i in range(11):
            rows = 10.0 * i + np.arange(1, 4)[:, None]
            file.update({f"{key}_{i}": rows for key in ("observations", "actions", "rewards")} | {f"terminated_{i}": i == 10})
    task = load_task("none", str(tmp_path / "dump.h5"))
    assert task.transitions.rewards.tolist() == [10 * i + t for i in range(11) for t in (1, 2)] + [103]
    assert np.flatnonzero(task.transitions.terminals).tolist() == [22]


def test_antmaze_scores_the_share_of_trajectories_that_reach_the_goal(tmp_path, monkeypatch):
    """As in D4RL's files, each step at the goal is a terminal, and the trajectory goes on to its timeout."""

    at_goal, timeouts = np.isin(np.arange(40), [3, 4, 6, 28, 29]), np.arange(40) % 10 == 9
    arrays = {"observations": np.ones((40, 29)), "actions": np.zeros((40, 8)), "rewards": 1.0 * at_goal}
    monkeypatch.setenv("D4RL_DATASET_DIR", str(tmp_path))
    generate.save(path := cache.cached_path(CATALOG["antmaze-umaze-v2"]), arrays | {"terminals": at_goal, "timeouts": timeouts})
    cached, own = load_task("antmaze-umaze-v2"), load_task("antmaze-umaze-v2", path)
    assert cached.data["normalized_score"] == own.data["normalized_score"] == 50
    assert (cached.data["rows"], cached.transitions.terminals.sum()) == (36, 4)
    assert (own.data["rows"], own.transitions.terminals.sum()) == (37, 5)
