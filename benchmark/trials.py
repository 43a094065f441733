"""sajrip_continuous.py with one of the four changes in the authors' later code. --exp-name chooses which.

python -m benchmark.trials --exp-name pre-tanh --env-id maze2d-umaze-generated --num-smooth-states 0 --sigma-joint 0
"""

import torch
import torch.nn.functional as F
from torch import Tensor

import sajrip_continuous as script
from d4rl_tasks import UserError, flags, plain_errors


class PreTanh(script.Agent):
    """The discriminator sees actions before the tanh; real ones go through atanh. For actions within +-1."""

    def fake(self, s_fake: Tensor) -> Tensor:
        return self.actor.net(s_fake, self.z)

    def critic_loss(self, s: Tensor, a: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        self.z = torch.randn(len(s), self.actor.noise_dim, device=self.device)
        self.raw: Tensor | None = None
        return super().critic_loss(s, a, y)

    def generator_loss(self, s_fake: Tensor, a_fake: Tensor) -> Tensor:
        self.raw = self.fake(s_fake)
        return super().generator_loss(s_fake, self.raw)

    def discriminator_loss(self, s: Tensor, a: Tensor, labels: Tensor, s_fake: Tensor, a_fake: Tensor) -> tuple[Tensor, ...]:
        with torch.no_grad():
            raw = self.fake(s_fake) if self.raw is None else self.raw.detach()
        return super().discriminator_loss(s, a.clamp(-1 + 1e-7, 1 - 1e-7).atanh(), labels, s_fake, raw)


class ScaledQ(script.Agent):
    """Q is weighted 10 / (moving mean of |Q|) against a generator loss of weight 1. Adam ignores the common factor alpha."""

    mean_size: Tensor | None = None

    def lower_q(self, s: Tensor, a: Tensor) -> Tensor:
        q = torch.minimum(self.qf1(s, a), self.qf2(s, a))
        size = q.detach().abs().mean()
        self.mean_size = size if self.mean_size is None else self.mean_size.lerp(size, self.args.tau * self.args.policy_frequency)
        return self.alpha * 10 / self.mean_size * q.mean()


class Huber(script.Agent):
    """The critics' loss is linear in errors above 500."""

    def critic_loss(self, s: Tensor, a: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        q1, q2 = self.qf1(s, a).squeeze(1), self.qf2(s, a).squeeze(1)
        return F.huber_loss(q1, y, delta=500.0) + F.huber_loss(q2, y, delta=500.0), q1.detach().mean()


class ClampedZ(script.Actor):
    """The actor's noise is clamped to +-3."""

    def forward(self, s: Tensor, z: Tensor | None = None) -> Tensor:
        if z is None:
            z = torch.randn(*s.shape[:-1], self.noise_dim, device=s.device)
        return super().forward(s, z.clamp(-3, 3))


TRIALS = {"pre-tanh": PreTanh, "scaled-q": ScaledQ, "huber": Huber, "clamped-z": ClampedZ}

if __name__ == "__main__":
    with plain_errors():
        args = flags.parse(script.Args, __doc__)
        if args.exp_name not in TRIALS:
            raise UserError(f"--exp-name must be one of {', '.join(TRIALS)}")
        trial = TRIALS[args.exp_name]
        setattr(script, trial.__bases__[0].__name__, trial)
        script.train(args)
