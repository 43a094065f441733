"""State-Action Joint Regularized Implicit Policy for offline RL: the paper's Algorithm 2, with Table 2's defaults.

An actor that turns noise into actions is trained to maximise Q, and, as the generator of a GAN, to keep its
state-action pairs like the dataset's. Adding a little noise to states smooths both the critics and the match.

    python sajrip_continuous.py --env-id hopper-medium-v0
    python sajrip_continuous.py --env-id hopper-medium-v0 --run-dir runs/hopper  # the same command again resumes
    python sajrip_continuous.py --eval-only --run-dir runs/hopper

Equation numbers are the paper's. docs/algorithm.md lists the choices that the paper leaves open.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from d4rl_tasks import Spaces, Task, UserError, is_adroit, load_task, plain_errors
from sajrip_utils import flags, speed
from sajrip_utils.runs import Run, evaluate_saved


@dataclass
class Args:
    env_id: str = "hopper-medium-v0"
    """a D4RL, Minari or Gymnasium id, or `none` for data without a simulator"""
    dataset_path: Path | None = None
    """an HDF5 or .npz file with D4RL's keys, used in place of the id's own data"""
    original_d4rl: bool = False
    """take the data, simulator and score from the installed `gym` and `d4rl` packages"""
    run_dir: Path | None = None
    """the folder to write to, or to resume from; None is runs/{env_id}__{exp_name}__{seed}__{time}"""
    exp_name: str = Path(__file__).stem
    """the name of this experiment"""
    seed: flags.Natural = 0
    """seed of the experiment"""
    cuda: bool = True
    """train on the GPU if there is one"""
    track: bool = False
    """log to Weights & Biases as well"""
    wandb_project_name: str = "sajrip"
    """the W&B project"""
    wandb_entity: str | None = None
    """the W&B team"""

    # The algorithm
    total_timesteps: flags.Count = 1_000_000
    """number of updates"""
    warm_start_steps: flags.Natural = 40_000
    """updates at the start in which the actor only imitates the data"""
    batch_size: flags.Size = 512
    """transitions in each update"""
    gamma: flags.Fraction = 0.99
    """discount factor"""
    tau: flags.Rate = 0.005
    """beta: how far the target networks move in each update"""
    lmbda: flags.Fraction = 0.75
    """lambda: the weight of the lower critic in the Bellman target"""
    q_lr: flags.Rate = 3e-4
    """learning rate of the critics"""
    policy_lr: flags.Rate = 2e-4
    """learning rate of the actor"""
    discriminator_lr: flags.Rate = 2e-4
    """learning rate of the discriminator"""
    policy_frequency: flags.Count = 2
    """k: the actor is trained in every k-th update"""
    log_alpha: flags.Exponent = None
    """log of the weight of the GAN term in the actor's loss; None is 8 on Adroit and 4 elsewhere"""
    matching: Literal["joint", "conditional"] = "joint"
    """the fake pairs' states: a second draw from the data (joint), or those of the real pairs (conditional)"""
    num_smooth_states: flags.SizeOrZero = 50
    """N_B: noisy copies of each next state in the Bellman target"""
    num_action_samples: flags.Size = 1
    """N_a: actions drawn at each of those states"""
    sigma_bellman: flags.Scale = 3e-4
    """sigma_B: standard deviation of the noise on the next states"""
    sigma_joint: flags.Scale = 3e-4
    """sigma_J: standard deviation of the noise on the fake pairs' states in joint matching"""
    mirrored_noise: bool = False
    """not in the paper: draw the N_B copies as mirrored pairs, so that fewer are needed"""

    # Evaluation
    eval_frequency: flags.Count = 1_000
    """updates between evaluations; each one writes a checkpoint"""
    eval_episodes: flags.Size = 10
    """episodes in each evaluation"""
    eval_workers: flags.Workers = None
    """processes that evaluate while training goes on; None is one for each spare core, up to 4"""
    eval_only: bool = False
    """evaluate the policy saved in --run-dir, and do not train"""
    capture_video: bool = False
    """record an episode of the final policy in the run's `videos` folder"""

    # Speed (docs/speed.md)
    compile: flags.Switch = None
    """use torch.compile; None does so when the run is long enough to gain"""
    bfloat16_offsets: bool = True
    """where bfloat16 is native, use it for the differences between the copies of a state"""
    cuda_graphs: bool = False
    """replay each update from a CUDA graph (not yet tested on a GPU)"""

    def __post_init__(self) -> None:
        if self.log_alpha is None:
            self.log_alpha = 8.0 if is_adroit(self.env_id) else 4.0
        if self.mirrored_noise and (self.num_smooth_states == 0 or self.num_smooth_states % 2):
            raise UserError("--mirrored-noise draws pairs, so --num-smooth-states must be even and at least 2")


class MLP(nn.Module):
    """The shape of every network. With (s, a) in and one number out, it is a critic or the discriminator."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(inputs, 400)
        self.fc2 = nn.Linear(400, 300)
        self.fc3 = nn.Linear(300, outputs)

    def forward(self, *inputs: Tensor) -> Tensor:
        x = F.leaky_relu_(self.fc1(torch.cat(inputs, dim=-1)))
        x = F.leaky_relu_(self.fc2(x))
        return self.fc3(x)


class Actor(nn.Module):
    """The implicit policy (Eq. 5): noise z goes in beside the state, so the actions can take any distribution."""

    kind = "implicit"

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.noise_dim = max(1, min(10, spaces.state_dim // 2))
        self.net = MLP(spaces.state_dim + self.noise_dim, spaces.action_dim)
        low, high = torch.tensor(spaces.action_low), torch.tensor(spaces.action_high)
        self.action_scale, self.action_bias = nn.Buffer((high - low) / 2), nn.Buffer((high + low) / 2)

    def forward(self, s: Tensor, z: Tensor | None = None) -> Tensor:
        if z is None:
            z = torch.randn(*s.shape[:-1], self.noise_dim, device=s.device)
        x = self.net(s, z)
        return torch.tanh(x) * self.action_scale + self.action_bias


class Policy(nn.Module):
    """How a trained agent acts: it draws 10 actions and takes the one that the first critic likes best."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self.actor = Actor(spaces)
        self.qf1 = MLP(spaces.state_dim + spaces.action_dim, 1)

    def forward(self, observations: Tensor) -> Tensor:
        s = observations[:, None].expand(-1, 10, -1)  # (n, 10, state)
        a = self.actor(s)  # (n, 10, action)
        best = self.qf1(s, a).argmax(dim=1, keepdim=True)
        return a.gather(1, best.expand(-1, 1, a.shape[-1])).squeeze(1)


def parameters(*nets: nn.Module) -> list[Tensor]:
    return [p for net in nets for p in net.parameters()]


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """One gradient step. Gradients are computed only for the parameters that this optimizer owns."""
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


class Agent:
    """The dataset, the networks and their optimizers, all on one device, and the update that trains them."""

    def __init__(self, args: Args, task: Task, device: torch.device) -> None:
        assert args.log_alpha is not None
        self.args, self.device, self.alpha = args, device, math.exp(args.log_alpha)
        self.dataset = [torch.from_numpy(array).to(device) for array in task.transitions]  # s, a, r, s', done
        self.states = self.dataset[0]

        pair_dim = task.spaces.state_dim + task.spaces.action_dim
        self.policy = Policy(task.spaces).to(device)
        self.actor, self.qf1 = self.policy.actor, self.policy.qf1
        self.qf2 = MLP(pair_dim, 1).to(device)
        self.discriminator = MLP(pair_dim, 1).to(device)  # gives a logit: D(s, a) is its sigmoid
        self.actor_target, self.qf1_target, self.qf2_target = copy.deepcopy((self.actor, self.qf1, self.qf2))
        self.online_parameters = parameters(self.actor, self.qf1, self.qf2)
        self.target_parameters = parameters(self.actor_target, self.qf1_target, self.qf2_target)

        def adam(*nets: nn.Module, lr: float, beta1: float) -> torch.optim.Adam:
            return torch.optim.Adam(parameters(*nets), lr, betas=(beta1, 0.999), fused=True, capturable=args.cuda_graphs)

        self.q_optimizer = adam(self.qf1, self.qf2, lr=args.q_lr, beta1=0.9)
        self.actor_optimizer = adam(self.actor, lr=args.policy_lr, beta1=0.4)
        self.discriminator_optimizer = adam(self.discriminator, lr=args.discriminator_lr, beta1=0.4)

    def update(self, train_actor: bool, warm_start: bool) -> dict[str, Tensor]:
        """One iteration of Algorithm 2. It returns values to log as tensors, so it never waits for the device."""
        args = self.args
        rows = self.sample_rows()
        s, a, r, s_next, done = (column[rows] for column in self.dataset)

        # The critics regress on the smoothed Bellman target.
        with torch.no_grad():
            y = r + args.gamma * (1 - done) * self.smoothed_value(*self.noisy_copies(s_next))  # Eq. 8
        qf_loss, qf1_values = self.critic_loss(s, a, y)
        descend(self.q_optimizer, qf_loss)
        logs = {"losses/qf_loss": qf_loss, "losses/qf1_values": qf1_values}

        # Fake pairs (Eq. 6). In joint matching their states are not the real pairs' states.
        if args.matching == "joint":
            s_fake = self.states[self.sample_rows()] + args.sigma_joint * torch.randn_like(s)  # Eq. 9
        else:
            s_fake = s
        a_fake = self.actor(s_fake)

        # The actor fools the discriminator and, after the warm start, maximises Q as well.
        if train_actor:
            generator_loss = self.generator_loss(s_fake, a_fake)
            actor_loss = self.alpha * generator_loss
            if not warm_start:
                actor_loss = actor_loss - self.lower_q(s, self.actor(s))  # Eq. 7
            descend(self.actor_optimizer, actor_loss)
            logs |= {"losses/actor_loss": actor_loss, "losses/generator_loss": generator_loss}

        # The discriminator tells real pairs, with soft labels (appendix D.2.1), from fake ones.
        labels = torch.empty_like(r).uniform_(0.8, 1.0)
        discriminator_loss, d_real, d_fake = self.discriminator_loss(s, a, labels, s_fake, a_fake.detach())
        descend(self.discriminator_optimizer, discriminator_loss)
        logs |= {"losses/discriminator_loss": discriminator_loss, "gan/d_real": d_real, "gan/d_fake": d_fake}

        # The target networks follow: target += tau * (online - target).
        with torch.no_grad():
            torch._foreach_lerp_(self.target_parameters, self.online_parameters, args.tau)
        return {tag: value.detach() for tag, value in logs.items()}

    def sample_rows(self) -> Tensor:
        """Replay sampling: uniform, with replacement."""
        return torch.randint(len(self.states), (self.args.batch_size,), device=self.device)

    def noisy_copies(self, s_next: Tensor) -> tuple[Tensor, Tensor]:
        """The states that Eq. 8 averages over, (batch, copies, state), and the actor's noise at each, (batch, copies, z)."""
        args, (batch, state_dim) = self.args, s_next.shape
        n_b, n_a = args.num_smooth_states, args.num_action_samples
        if args.mirrored_noise:  # (eps, z) and (-eps, -z): the linear parts of their errors cancel
            eps = torch.randn(batch, n_b // 2, state_dim, device=self.device)
            z = torch.randn(batch, n_b // 2 * n_a, self.actor.noise_dim, device=self.device)
            eps, z = torch.cat([eps, -eps], dim=1), torch.cat([z, -z], dim=1)
        else:  # s' itself and N_B copies; with N_B = 0, Eq. 8 is Eq. 4
            eps = torch.randn(batch, n_b, state_dim, device=self.device)
            eps = torch.cat([torch.zeros_like(s_next[:, None]), eps], dim=1)
            z = torch.randn(batch, (1 + n_b) * n_a, self.actor.noise_dim, device=self.device)
        return (s_next[:, None] + args.sigma_bellman * eps).repeat_interleave(n_a, dim=1), z

    def smoothed_value(self, s: Tensor, z: Tensor) -> Tensor:
        """The expectation in Eq. 8, (batch,). Nine tenths of an update's arithmetic is here."""
        a = self.actor_target(s, z)
        q1, q2 = self.qf1_target(s, a), self.qf2_target(s, a)  # (batch, copies, 1)
        q = self.args.lmbda * torch.minimum(q1, q2) + (1 - self.args.lmbda) * torch.maximum(q1, q2)
        return q.mean(dim=(1, 2))

    def critic_loss(self, s: Tensor, a: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        q1, q2 = self.qf1(s, a).squeeze(1), self.qf2(s, a).squeeze(1)
        return F.mse_loss(q1, y) + F.mse_loss(q2, y), q1.detach().mean()

    def lower_q(self, s: Tensor, a: Tensor) -> Tensor:
        return torch.minimum(self.qf1(s, a), self.qf2(s, a)).mean()

    def generator_loss(self, s_fake: Tensor, a_fake: Tensor) -> Tensor:
        return -F.logsigmoid(self.discriminator(s_fake, a_fake)).mean()  # -log D

    def discriminator_loss(self, s: Tensor, a: Tensor, labels: Tensor, s_fake: Tensor, a_fake: Tensor) -> tuple[Tensor, ...]:
        real, fake = self.discriminator(s, a).squeeze(1), self.discriminator(s_fake, a_fake).squeeze(1)
        loss = F.binary_cross_entropy_with_logits(real, labels) - F.logsigmoid(-fake).mean()  # the second is -log(1 - D)
        return loss, real.detach().sigmoid().mean(), fake.detach().sigmoid().mean()

    @torch.no_grad()
    def action_spread(self) -> Tensor:
        """The actions' standard deviation over z. Near 0, the actor ignores its noise: the GAN has collapsed."""
        s = self.states[:: max(1, len(self.states) // 128), None].expand(-1, 16, -1)
        z = torch.randn(len(s), 16, self.actor.noise_dim, generator=torch.Generator().manual_seed(0))  # not training's stream
        return self.actor(s, z.to(self.device)).std(dim=1).mean()


def speed_up(agent: Agent) -> Callable[[bool, bool], dict[str, Tensor]]:
    """Return `agent.update`, made faster. Nothing here is needed to understand the algorithm."""
    args, device = agent.args, agent.device
    copies = (args.num_smooth_states + (not args.mirrored_noise)) * args.num_action_samples
    targets = agent.actor_target.net, agent.qf1_target, agent.qf2_target
    if args.bfloat16_offsets and speed.offsets_pay(device, copies):
        # With few state dimensions z moves the actor's layers a long way, and its offsets are not small enough to round.
        for net in targets if agent.states.shape[1] >= 8 else targets[1:]:
            net.fc2 = speed.OffsetLinear(net.fc2)
    if speed.should_compile(args.compile, device, args.total_timesteps, args.batch_size, copies):
        for net in targets:
            net.fc1 = speed.NarrowLinear(net.fc1)
            net.fc3 = speed.DotLinear(net.fc3) if net.fc3.out_features == 1 else net.fc3
        losses = ["critic_loss", "lower_q", "generator_loss", "discriminator_loss"] if device.type == "cuda" else []
        speed.compile_methods(agent, ["smoothed_value", *losses])
    if device.type == "cpu":
        speed.use_fastest_float32()
        agent.smoothed_value = speed.in_cache_sized_chunks(agent.smoothed_value)  # type: ignore[method-assign,assignment]
    return speed.cuda_graphed(agent.update, device) if args.cuda_graphs else agent.update


def train(args: Args) -> None:
    device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
    task = load_task(args.env_id, args.dataset_path, args.original_d4rl)
    torch.manual_seed(args.seed)
    agent = Agent(args, task, device)
    update = speed_up(agent)

    # Run keeps the run folder: it resumes from the checkpoint, and writes TensorBoard, progress.csv and result.json.
    with Run(args, task, agent) as run:
        for step in run.remaining_steps():
            run.record(step, update(step % args.policy_frequency == 0, step <= args.warm_start_steps))
            if step % args.eval_frequency == 0 or step == args.total_timesteps:
                run.save_and_evaluate({"gan/action_spread": agent.action_spread()})
        run.finish()  # the score is the mean of the last five evaluations, never the best one


def main() -> None:
    with plain_errors():
        args = flags.parse(Args, __doc__)
        if args.eval_only:
            evaluate_saved(args, Policy)
        else:
            train(args)


if __name__ == "__main__":
    main()
