"""--normalize: from the log's own units to numbers of size 1, and back. Not the paper's, and without the flag nothing changes."""

import numpy as np
import torch
from torch import Tensor, nn

from d4rl_tasks import Spaces
from d4rl_tasks.data.transitions import Transitions

FAR = 10.0  # standard deviations; a state further out is taken to lie here
SAMPLE_ROWS = 200_000  # enough for quantiles, and for a state's mean and deviation


def _sample(values: np.ndarray) -> np.ndarray:
    """In float64: float32 would give a constant 101325 a deviation of 37."""
    rows = np.random.default_rng(0).integers(len(values), size=SAMPLE_ROWS) if len(values) > SAMPLE_ROWS else slice(None)
    return values[rows].astype(np.float64)


def _fences(values: np.ndarray, share: float, widths: float = 1) -> tuple[np.ndarray, np.ndarray]:
    """Limits that only rare huge values pass: `widths` times the range of all but the extreme `share`, beyond each end of it.

    A column that rarely moves at all, such as a sparse reward, has none.
    """
    low, high = np.quantile(_sample(values), [share, 1 - share], axis=0)
    margin = np.where(high > low, widths * (high - low), np.inf)
    return low - margin, high + margin


def scaled_rewards(rewards: np.ndarray, terminals: np.ndarray, gamma: float) -> np.ndarray:
    """Centred and of size 1, with the same best policy.

    A terminal also gives up the mean reward of the steps that would have followed, so every Q moves by the same amount.
    A rare huge reward is cut to more than any run of ordinary ones adds up to.
    """
    ordinary = rewards.astype(np.float64).clip(*_fences(rewards, 0.002))
    if gamma == 1:  # there is no finite amount to move Q by
        return (rewards / (np.sqrt(np.mean(ordinary**2)) or 1)).astype(np.float32)
    shift = ordinary.mean() * (1 + terminals.astype(np.float64) * gamma / (1 - gamma))
    low, high = _fences(rewards, 0.002, 1 / (1 - gamma))
    lifetime = abs(ordinary.mean()) / (1 - gamma)
    return ((rewards.clip(low - lifetime, high + lifetime) - shift) / ((ordinary - shift).std() or np.inf)).astype(np.float32)


class Units(nn.Module):
    """The two ends of a policy: `states` takes the user's observations, and `actions` gives the user's actions."""

    def __init__(self, spaces: Spaces, normalize: bool) -> None:
        super().__init__()
        self.normalize, ones = normalize, [1.0] * spaces.action_dim
        self.spaces = Spaces(spaces.state_dim, [-one for one in ones], ones) if normalize else spaces  # what the networks see
        self.low = nn.Buffer(torch.tensor(spaces.action_low), persistent=normalize)
        self.high = nn.Buffer(torch.tensor(spaces.action_high), persistent=normalize)
        if normalize:
            self.state_mean, self.state_gain = nn.Buffer(torch.zeros(spaces.state_dim)), nn.Buffer(torch.ones(spaces.state_dim))

    def states(self, observations: Tensor) -> Tensor:
        return (observations - self.state_mean).mul_(self.state_gain).clamp_(-FAR, FAR) if self.normalize else observations

    def actions(self, a: Tensor) -> Tensor:
        a = self.low + (a + 1) / 2 * (self.high - self.low) if self.normalize else a
        return a.clamp(self.low, self.high)  # rounding may pass a bound

    def fit(self, transitions: Transitions, gamma: float, reward_shift: float) -> list[Tensor]:
        """Take the scales from the log, and return s, a, r, s' and done as the networks are to see them."""
        s, a, r, s_next, done = transitions
        r = r + np.float32(reward_shift) if reward_shift else r
        if not self.normalize:
            return [torch.from_numpy(array) for array in (s, a, r, s_next, done)]
        sample = _sample(s).clip(*_fences(s, 0.01))
        moves = np.ptp(sample, axis=0) > 0  # a column that never moved has no effect when it moves later
        self.state_mean.copy_(torch.from_numpy(sample.mean(axis=0)))
        self.state_gain.copy_(torch.from_numpy(1 / np.where(moves, sample.std(axis=0), np.inf)))
        # The actions keep to the log's own range: the critics know nothing of the rest, nor of an action that never moved.
        inside = np.stack([a.min(axis=0), a.max(axis=0)]).clip(*_fences(a, 0.002))
        self.low, self.high = (bound.clone() for bound in torch.from_numpy(inside).float().clamp(self.low, self.high))
        reach = (self.high > self.low).float()
        self.spaces = Spaces(self.spaces.state_dim, (-reach).tolist(), reach.tolist())
        actions = (torch.from_numpy(a) - self.low).div_((self.high - self.low) / 2).sub_(1).clamp_(-1, 1).where(reach > 0, 0)
        states, next_states = self.states(torch.from_numpy(s)), self.states(torch.from_numpy(s_next))
        return [states, actions, torch.from_numpy(scaled_rewards(r, done, gamma)), next_states, torch.from_numpy(done)]
