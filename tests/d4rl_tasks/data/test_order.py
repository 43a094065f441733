"""Rows are never paired with the wrong next state, and sound logs are not refused for it."""

import numpy as np
import pytest
from example_logs import pendulum, plant, rows_of, without
from hypothesis import given, settings
from hypothesis import strategies as st

from d4rl_tasks import UserError
from d4rl_tasks.data.arrays import read_log
from d4rl_tasks.data.stored import in_memory
from d4rl_tasks.data.transitions import user_steps


def kept(arrays, horizon=None):
    return int(user_steps(read_log(in_memory(without(arrays, "next_observations"))), horizon).kept.sum())


@pytest.mark.parametrize("envs", [2, 3, 6])
def test_interleaved_envs(envs, load):
    order = np.arange(1200).reshape(envs, -1).T
    with pytest.raises(UserError, match=f"{envs} envs or units, interleaved"):
        load(rows_of(pendulum(), order.ravel()))
    with pytest.raises(UserError, match="swap the first two axes"):
        load(rows_of(pendulum(), order.T))
    stacked, flat = load(rows_of(pendulum(), order)), load(pendulum())
    np.testing.assert_equal(*(np.unique(np.column_stack(task.transitions), axis=0) for task in (stacked, flat)))
    assert stacked.data["episodic_return"] == pytest.approx(flat.data["episodic_return"])


@pytest.mark.parametrize("keys", [(), ("timeouts",)])
def test_shuffled_rows(keys, load):
    shuffled = rows_of(without(pendulum(), *keys), np.random.default_rng(0).permutation(1200))
    with pytest.raises(UserError, match=r"shuffled.*as_is"):
        load(shuffled)
    assert load(shuffled | {"as_is": True}).data["rows"] > 1190


@pytest.mark.parametrize("lengths", [[150] * 4, [100] * 6, [400] * 3, [199] * 3, [70, 160, 95, 130, 55, 110]])
def test_episodes_of_another_length_than_the_horizon(lengths):
    with pytest.raises(UserError, match=r"the state jumps .* Set 'timeouts'"):
        kept(without(plant(lengths), "timeouts"), horizon=200)
    assert kept(plant(lengths), horizon=200) == sum(lengths) - len(lengths)


@pytest.mark.parametrize("change", [np.zeros_like, lambda flags: np.roll(flags, 1)], ids=["never set", "a row late"])
def test_timeouts_in_the_wrong_place(change):
    with pytest.raises(UserError, match="the state jumps every"):
        kept(pendulum() | {"timeouts": change(pendulum()["timeouts"])})


@settings(max_examples=20)
@given(st.lists(st.integers(2, 150), min_size=1, max_size=6), st.integers(0, 99), st.integers(1, 9), st.sampled_from([0, 0.3, 3]))
def test_sound_logs_are_kept_whatever_their_size_noise_and_units(lengths, seed, size, noise):
    arrays = plant(lengths, seed, size, noise)
    for states in arrays["observations"] * 10.0 ** np.arange(size), np.round(arrays["observations"] - 5):
        assert kept(arrays | {"observations": states}) == sum(lengths) - len(lengths)


def test_a_long_run_with_daily_cycles_is_kept():
    arrays, hour = plant([1200], size=1), np.arange(1200) % 24
    noise = np.random.default_rng(0).normal(0, 0.01, 1200)
    arrays["observations"] = np.column_stack([arrays["observations"], hour, hour > 7, np.sin(hour * np.pi / 12) ** 5 + noise])
    assert kept(arrays) == 1199
    assert kept(without(arrays, "timeouts"), horizon=200) == 1194
