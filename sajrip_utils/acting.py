"""--deterministic: one action from a few of the actor's, which never lies between two modes. Not the paper's."""

import torch
from torch import Tensor


def within_one_mode(a: Tensor, q: Tensor, trusts_critics: Tensor, first_is_typical: bool) -> Tensor:
    """From 10 actions at each state, (n, 10, action), and their values, (n, 10, 1), one action, (n, action).

    With trust in the critics, it is the mean of the best three, as far as they share a mode with the best. Without, it is the
    mean of the densest mode, or the first action if that is typical and in the mode.
    """
    distances = (a[:, None] - a[:, :, None]).norm(dim=3)  # (n, 10, 10)
    gap = distances.topk(3, largest=False).values[..., 2:]  # to the second neighbour: large between two modes
    is_stray = gap > 2 * gap.topk(5, dim=1, largest=False).values[:, 4:]
    rating = torch.where(trusts_critics, q.masked_fill(is_stray, -torch.inf), -gap)

    neighbours = torch.where(distances <= 3 * gap, 1.0, 0.0)
    members = neighbours.gather(1, rating.argmax(dim=1, keepdim=True).expand(-1, 1, 10)).transpose(1, 2)  # (n, 10, 1)
    members = torch.where(trusts_critics & (rating < rating.topk(3, dim=1).values[:, 2:]), 0.0, members)
    mean = (a * members).sum(dim=1) / members.sum(dim=1)
    return torch.where(~trusts_critics & (members[:, 0] * first_is_typical > 0), a[:, 0], mean)
