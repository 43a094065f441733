"""--normalize: the networks see the same numbers whatever the log's units."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmark.baselines.synthetic import random_task
from d4rl_tasks import Spaces
from sajrip_utils.units import Units, scaled_rewards

LOG = random_task(3, 2, rows=5000).transitions
WIDE = Spaces(3, [-1e30] * 2, [1e30] * 2)
SIZES = st.floats(-6, 6).map(lambda power: 10**power)


def fitted(**changes):
    units = Units(WIDE, normalize=True)
    log = LOG._replace(**{name: array.astype(np.float32) for name, array in changes.items()})
    return units, units.fit(log, gamma=0.99, reward_shift=0.0)


@given(SIZES, st.floats(-300, 300), SIZES, st.floats(-300, 300), SIZES)
def test_units_do_not_matter(state_size, state_offset, action_size, action_offset, reward_size):
    units, seen = fitted(
        observations=(LOG.observations + state_offset) * state_size,
        next_observations=(LOG.next_observations + state_offset) * state_size,
        actions=(LOG.actions + action_offset) * action_size,
        rewards=LOG.rewards * reward_size,
    )
    torch.testing.assert_close(seen, fitted()[1], rtol=0, atol=3e-4)
    np.testing.assert_allclose(units.actions(seen[1]) / action_size - action_offset, LOG.actions, atol=3e-4)


def test_columns_that_never_moved():
    units, (s, a, *_) = fitted(observations=LOG.observations * [1, 1, 0] + 101325, actions=LOG.actions * [1, 0] + 7)
    assert s.std(dim=0).tolist() == pytest.approx([1, 1, 0], abs=1e-3) and not a[:, 1].any()
    assert units.states(torch.tensor([0.0, 0.0, 99_000.0]))[2] == 0
    assert units.actions(torch.tensor([[5.0, 5.0], [-5.0, -5.0]]))[:, 1].tolist() == [7, 7]
    assert (units.spaces.action_low, units.spaces.action_high) == ([-1, 0], [1, 0])


def test_rare_huge_values_leave_the_rest_at_size_1():
    spiked = {name: getattr(LOG, name).copy() for name in ("observations", "actions", "rewards")}
    for array in spiked.values():
        array[:5] = 1e9
    s, a, r, *_ = fitted(**spiked)[1]
    s_clean, a_clean, r_clean, *_ = fitted()[1]
    assert s[5:].std() > 0.9 * s_clean.std() and a[5:].std() > 0.45 * a_clean.std() and r[5:].std() > 0.8 * r_clean.std()
    assert s.max() == 10 and a.max() == 1 and 100 < r.max() < 1000


@pytest.mark.parametrize("gamma", [0.0, 0.9, 0.99])
def test_scaled_rewards_move_every_return_by_the_same_amount(gamma):
    """Two episodes that terminate at different times, and one that goes on for ever."""
    rewards, terminals = np.random.default_rng(0).uniform(2, 3, 3000).astype(np.float32), np.zeros(3000, np.float32)
    terminals[[4, 49]] = 1
    episodes = [slice(0, 5), slice(5, 50), slice(50, 3000)]
    before, after = (
        np.array([r[rows] @ gamma ** np.arange(len(r[rows])) for rows in episodes])
        for r in (rewards, scaled_rewards(rewards, terminals, gamma))
    )
    slopes = np.diff(after) / np.diff(before)
    assert slopes[0] > 0 and slopes[0] == pytest.approx(slopes[1], rel=1e-3)


def test_constant_and_sparse_rewards():
    constant, sparse, never = np.full(5000, 0.1, np.float32), np.float32(np.arange(5000) == 7), np.zeros(5000, np.float32)
    assert not scaled_rewards(constant, never, 0.99).any()
    assert scaled_rewards(constant, sparse, 0.99)[7] < -10  # staying alive still pays
    assert scaled_rewards(sparse, never, 0.99).std() == pytest.approx(1)
    assert scaled_rewards(constant, sparse, 1.0).tolist() == pytest.approx([1] * 5000)


def test_without_the_flag_only_the_reward_shift_applies():
    s, a, r, *_ = Units(WIDE, normalize=False).fit(LOG, gamma=0.99, reward_shift=-1.0)
    assert np.shares_memory(s.numpy(), LOG.observations) and np.array_equal(a, LOG.actions) and np.array_equal(r, LOG.rewards - 1)
