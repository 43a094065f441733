"""Algorithm 2 in plain eager PyTorch, with no tuning: the speed baseline, and the oracle of the tests.

It shares no code with the scripts. It draws its random numbers in the same order, so one seed gives both the same noise.
"""

import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from d4rl_tasks import Task


def network(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, 400), nn.LeakyReLU(), nn.Linear(400, 300), nn.LeakyReLU(), nn.Linear(300, outputs))


class Eager(nn.Module):
    def __init__(self, args: Any, task: Task, device: torch.device) -> None:
        super().__init__()
        self.args, self.device = args, device
        self.data = [torch.tensor(array, device=device) for array in task.transitions]
        self.low, self.high = torch.tensor([task.spaces.action_low, task.spaces.action_high], device=device)
        state_dim, action_dim = task.spaces.state_dim, task.spaces.action_dim
        self.z_dim = max(1, min(10, state_dim // 2))
        self.actor = network(state_dim + self.z_dim, action_dim)
        self.qf1, self.qf2, self.discriminator = (network(state_dim + action_dim, 1) for _ in range(3))
        self.actor_target, self.qf1_target, self.qf2_target = map(copy.deepcopy, (self.actor, self.qf1, self.qf2))
        self.to(device)
        self.q_optimizer = torch.optim.Adam([*self.qf1.parameters(), *self.qf2.parameters()], args.q_lr)
        self.actor_optimizer = torch.optim.Adam(self.actor.parameters(), args.policy_lr, betas=(0.4, 0.999))
        self.d_optimizer = torch.optim.Adam(self.discriminator.parameters(), args.discriminator_lr, betas=(0.4, 0.999))

    def act(self, actor: nn.Module, s: Tensor) -> Tensor:
        z = torch.randn(len(s), self.z_dim, device=self.device)
        return self.low + (torch.tanh(actor(torch.cat([s, z], 1))) + 1) / 2 * (self.high - self.low)

    @torch.no_grad()
    def target(self, r: Tensor, s_next: Tensor, done: Tensor) -> Tensor:
        args, (n, state_dim) = self.args, s_next.shape
        states = s_next[:, None].repeat(1, 1 + args.num_smooth_states, 1)
        states[:, 1:] += args.sigma_bellman * torch.randn(n, args.num_smooth_states, state_dim, device=self.device)
        states = states.reshape(-1, state_dim).repeat_interleave(args.num_action_samples, 0)
        pairs = torch.cat([states, self.act(self.actor_target, states)], 1)
        q1, q2 = self.qf1_target(pairs), self.qf2_target(pairs)
        q = args.lmbda * torch.min(q1, q2) + (1 - args.lmbda) * torch.max(q1, q2)
        return r + args.gamma * (1 - done) * q.view(n, -1).mean(1)

    def update(self, train_actor: bool, warm_start: bool) -> dict[str, Tensor]:
        args, n = self.args, self.args.batch_size
        index = torch.randint(len(self.data[0]), (n,), device=self.device)
        s, a, r, s_next, done = (array[index] for array in self.data)
        real = torch.cat([s, a], 1)

        y = self.target(r, s_next, done)[:, None]
        losses = {"qf_loss": F.mse_loss(self.qf1(real), y) + F.mse_loss(self.qf2(real), y)}
        self.q_optimizer.zero_grad()
        losses["qf_loss"].backward()
        self.q_optimizer.step()

        s_fake = s
        if args.matching == "joint":
            s_fake = self.data[0][torch.randint(len(self.data[0]), (n,), device=self.device)]
            s_fake = s_fake + args.sigma_joint * torch.randn_like(s_fake)
        fake = torch.cat([s_fake, self.act(self.actor, s_fake)], 1)

        if train_actor:
            losses["actor_loss"] = -math.exp(args.log_alpha) * torch.log(torch.sigmoid(self.discriminator(fake))).mean()
            if not warm_start:
                own = torch.cat([s, self.act(self.actor, s)], 1)
                losses["actor_loss"] = losses["actor_loss"] - torch.min(self.qf1(own), self.qf2(own)).mean()
            self.actor_optimizer.zero_grad()
            losses["actor_loss"].backward()
            self.actor_optimizer.step()

        labels = 0.8 + 0.2 * torch.rand(n, 1, device=self.device)
        d_real, d_fake = torch.sigmoid(self.discriminator(real)), torch.sigmoid(self.discriminator(fake.detach()))
        losses["discriminator_loss"] = F.binary_cross_entropy(d_real, labels) + F.binary_cross_entropy(d_fake, 0 * labels)
        self.d_optimizer.zero_grad()
        losses["discriminator_loss"].backward()
        self.d_optimizer.step()

        for net, target in ((self.actor, self.actor_target), (self.qf1, self.qf1_target), (self.qf2, self.qf2_target)):
            for p, p_target in zip(net.parameters(), target.parameters(), strict=True):
                p_target.data.copy_(args.tau * p.data + (1 - args.tau) * p_target.data)
        return losses
