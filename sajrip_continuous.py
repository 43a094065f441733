"""State-Action Joint Regularized Implicit Policy for offline RL: the paper's Algorithm 2, with Table 2's defaults.

An actor that turns noise into actions is trained to maximise Q, and, as the generator of a GAN, to keep its
state-action pairs like the dataset's. Adding a little noise to states smooths both the critics and the match.

    python sajrip_continuous.py --env-id hopper-medium-v0
    python sajrip_continuous.py --env-id hopper-medium-v0 --run-dir runs/hopper  # the same command again resumes
    python sajrip_continuous.py --eval-only --run-dir runs/hopper
    python sajrip_continuous.py --env-id none --dataset-path my_log.npz

Equation numbers are the paper's. The defaults shown are the paper's, and hold on D4RL's tasks. Other data gets the
tuned recipe's: to learn the paper, skip all that is marked "not the paper's". See docs/algorithm.md and docs/tuned.md.
"""

import copy
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from d4rl_tasks import Spaces, Task, is_adroit, plain_errors
from sajrip_utils import acting, devices, flags, graphs, recipes, speed
from sajrip_utils.agent_state import leaves_training_alone
from sajrip_utils.runs import open_run
from sajrip_utils.saved_runs import evaluate_saved
from sajrip_utils.units import Units


@recipes.notes_what_is_given
@dataclass
class Args:
    env_id: str = "hopper-medium-v0"
    """a D4RL, Minari or Gymnasium id, or `none` for data without a simulator"""
    dataset_path: Path | None = None
    """an HDF5 or .npz file, or a Minari folder, used in place of the id's own data"""
    original_d4rl: bool = False
    """take the data, simulator and score from the installed `gym` and `d4rl` packages"""
    run_dir: Path | None = None
    """the folder to write to, or to resume from; None is runs/{env_id}__{exp_name}__{seed}__{time}"""
    exp_name: str = Path(globals().get("__file__", "notebook")).stem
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
    policy_beta1: flags.Decay = 0.4
    """Adam's beta_1 for the actor"""
    hidden_sizes: tuple[flags.Size, flags.Size] = (400, 300)
    """the hidden layers of every network"""
    policy_frequency: flags.Count = 2
    """k: the actor is trained in every k-th update"""
    log_alpha: flags.Exponent | None = None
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

    # Not the paper's
    recipe: Literal["paper", "tuned"] | None = None
    """defaults for the flags that are not given; None is paper on D4RL's tasks and tuned elsewhere"""
    normalize: bool = False
    """scale states, actions and rewards to size 1; the policy keeps the log's own units"""
    layer_norm: bool = False
    """LayerNorm in the critics, which bounds Q away from the data"""
    discriminator_shrink: flags.Size = 1
    """the discriminator's hidden layers are this many times smaller"""
    energy_weight: flags.Scale = 0.0
    """weight of the energy score in the actor's loss"""
    adaptive_q: bool = False
    """in place of Eq. 7's Q term, move the actor up Q from the logged actions, further the better the critics agree"""
    deterministic: bool = False
    """act with the target networks and fixed noise, so that an observation always gives the same action"""
    reward_shift: flags.Offset = 0.0
    """added to every logged reward, for training only"""
    mirrored_noise: bool = False
    """draw the N_B copies as mirrored pairs, so that fewer are needed"""

    # Evaluation
    eval_frequency: flags.Count = 1_000
    """updates between evaluations; each one writes a checkpoint"""
    eval_episodes: flags.Size = 10
    """episodes in each evaluation"""
    max_episode_steps: flags.Count | None = None
    """a longer episode is a fault of the env; None is 10,000, or the env's own limit if that is higher"""
    eval_workers: flags.Workers | None = None
    """processes that evaluate while training goes on; None is one for each spare core"""
    eval_only: bool = False
    """evaluate the policy saved in --run-dir, and do not train"""
    capture_video: bool = False
    """record an episode of the final policy in the run's `videos` folder"""

    # Speed (docs/speed.md)
    compile: flags.Switch = None
    """use torch.compile; None does so when the run is long enough to gain"""
    bfloat16_offsets: bool = True
    """where bfloat16 is native, use it for the differences between the copies of a state"""
    cuda_graphs: flags.Switch = None
    """replay each update from a CUDA graph, after a check; None does so in long runs on a GPU"""

    def __post_init__(self) -> None:
        paper = {"log_alpha": 8.0 if is_adroit(self.env_id) else 4.0} if self.log_alpha is None else {}
        recipes.fill_in(self, paper=paper, tuned=recipes.TUNED)


class MLP(nn.Module):
    """The shape of every network. With (s, a) in and one number out, it is a critic or the discriminator."""

    def __init__(self, inputs: int, outputs: int, hidden: tuple[int, int] = (400, 300), layer_norm: bool = False) -> None:
        super().__init__()
        self.fc1 = nn.Linear(inputs, hidden[0])
        self.fc2 = nn.Linear(hidden[0], hidden[1])
        self.fc3 = nn.Linear(hidden[1], outputs)
        self.norm1, self.norm2 = (nn.LayerNorm(size) if layer_norm else nn.Identity() for size in hidden)  # not the paper's

    def forward(self, *inputs: Tensor) -> Tensor:
        x = F.leaky_relu_(self.norm1(self.fc1(torch.cat(inputs, dim=-1))))
        x = F.leaky_relu_(self.norm2(self.fc2(x)))
        return self.fc3(x)


class Actor(nn.Module):
    """The implicit policy (Eq. 5): noise z goes in beside the state, so the actions can take any distribution."""

    kind = "implicit"

    def __init__(self, spaces: Spaces, hidden: tuple[int, int] = (400, 300)) -> None:
        super().__init__()
        self.noise_dim = max(1, min(10, spaces.state_dim // 2))
        self.net = MLP(spaces.state_dim + self.noise_dim, spaces.action_dim, hidden)
        low, high = torch.tensor(spaces.action_low), torch.tensor(spaces.action_high)
        self.action_scale, self.action_bias = nn.Buffer((high - low) / 2), nn.Buffer((high + low) / 2)

    def forward(self, s: Tensor, z: Tensor | None = None) -> Tensor:
        if z is None:
            z = torch.randn_like(s.new_empty(*s.shape[:-1], self.noise_dim))
        x = self.net(s, z)
        return torch.tanh(x) * self.action_scale + self.action_bias


class Policy(nn.Module):
    """How a trained agent acts: it draws 10 actions and takes the one that the first critic likes best."""

    def __init__(self, units: Units, args: Args) -> None:
        super().__init__()
        self.units, spaces = units, units.spaces  # the units change nothing without --normalize
        self.actor = Actor(spaces, args.hidden_sizes)
        self.qf1 = MLP(spaces.state_dim + spaces.action_dim, 1, args.hidden_sizes, args.layer_norm)

    def forward(self, observations: Tensor) -> Tensor:
        s = self.units.states(observations)[:, None].expand(-1, 10, -1)  # (n, 10, state)
        return self.units.actions(self.choose(s))

    def choose(self, s: Tensor) -> Tensor:
        a = self.actor(s)  # (n, 10, action)
        best = self.qf1(s, a).argmax(dim=1, keepdim=True)
        return a.gather(1, best.expand(-1, 1, a.shape[-1])).squeeze(1)


class DeterministicPolicy(Policy):
    """Not the paper's. Of 10 actions from fixed noise, the mean of the best few if the critics agree, or else a typical one."""

    def __init__(self, units: Units, args: Args) -> None:
        super().__init__(units, args)
        z = torch.randn(5, self.actor.noise_dim)
        self.z, self.trusts_critics = nn.Buffer(torch.cat([z, -z])), nn.Buffer(torch.tensor(False))
        self.centred = self.actor.noise_dim >= units.spaces.action_dim  # with less noise, z = 0 gives no typical action
        self.z[0] *= not self.centred

    def choose(self, s: Tensor) -> Tensor:
        a = self.actor(s, self.z.expand(s.shape[0], -1, -1))
        return acting.within_one_mode(a, self.qf1(s, a), self.trusts_critics, self.centred)


def make_policy(units: Units, args: Args) -> Policy:
    return (DeterministicPolicy if args.deterministic else Policy)(units, args)


def parameters(*nets: nn.Module) -> list[Tensor]:
    return [p for net in nets for p in net.parameters()]


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """One gradient step. Gradients are computed only for the parameters that this optimizer owns."""
    optimizer.zero_grad()
    loss.backward(inputs=[p for group in optimizer.param_groups for p in group["params"] if p.requires_grad])
    optimizer.step()


class Agent:
    """The dataset, the networks and their optimizers, all on one device, and the update that trains them."""

    # A checkpoint holds every attribute but these.
    fixed: ClassVar[tuple[str, ...]] = ("args", "device", "dataset", "states", "online_parameters", "target_parameters")

    def __init__(self, args: Args, task: Task, device: torch.device) -> None:
        assert args.log_alpha is not None
        recipes.fit_to_log(args, task)
        self.args, self.device, self.alpha = args, device, math.exp(args.log_alpha)
        units = Units(task.spaces, args.normalize)
        self.dataset = [x.to(device) for x in units.fit(task.transitions, args.gamma, args.reward_shift)]  # s, a, r, s', done
        self.states = self.dataset[0]

        pair_dim = task.spaces.state_dim + task.spaces.action_dim
        self.policy = make_policy(units, args).to(device)
        self.actor, self.qf1 = self.policy.actor, self.policy.qf1
        self.qf2 = MLP(pair_dim, 1, args.hidden_sizes, args.layer_norm).to(device)
        first, second = (math.ceil(size / args.discriminator_shrink) for size in args.hidden_sizes)  # 1 in the paper
        self.discriminator = MLP(pair_dim, 1, (first, second)).to(device)  # gives a logit: D(s, a) is its sigmoid
        self.actor_target, self.qf1_target, self.qf2_target = copy.deepcopy((self.actor, self.qf1, self.qf2))
        self.online_parameters = parameters(self.actor, self.qf1, self.qf2)
        self.target_parameters = parameters(self.actor_target, self.qf1_target, self.qf2_target)
        self.agreement, self.logged_spread, self.q_step = (torch.zeros((), device=device) for _ in range(3))  # not the paper's
        if args.deterministic:  # not the paper's: an average over recent updates is steadier
            self.policy.actor, self.policy.qf1 = self.actor_target, self.qf1_target

        def adam(*nets: nn.Module, lr: float, beta1: float) -> torch.optim.Adam:
            return torch.optim.Adam(parameters(*nets), lr, betas=(beta1, 0.999), fused=True, capturable=device.type == "cuda")

        self.q_optimizer = adam(self.qf1, self.qf2, lr=args.q_lr, beta1=0.9)
        self.actor_optimizer = adam(self.actor, lr=args.policy_lr, beta1=args.policy_beta1)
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
            if not warm_start and not args.adaptive_q:
                actor_loss = actor_loss - self.lower_q(s, self.actor(s))  # Eq. 7
            if args.energy_weight:  # not the paper's
                actor_loss = actor_loss + args.energy_weight * self.energy_score(s, a, args.adaptive_q and not warm_start)
            descend(self.actor_optimizer, actor_loss)
            logs |= {"losses/actor_loss": actor_loss, "losses/generator_loss": generator_loss}

        # The discriminator tells real pairs, with soft labels (appendix D.2.1), from fake ones.
        labels = torch.empty_like(r).uniform_(0.8, 1.0)
        discriminator_loss, d_real, d_fake = self.discriminator_loss(s, a, labels, s_fake, a_fake.detach())
        descend(self.discriminator_optimizer, discriminator_loss)
        logs |= {"losses/discriminator_loss": discriminator_loss, "gan/d_real": d_real, "gan/d_fake": d_fake}

        # The target networks follow: target += tau * (online - target).
        get_ema_multi_avg_fn(decay=1 - args.tau)(self.target_parameters, self.online_parameters, None)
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

    def energy_score(self, s: Tensor, a: Tensor, improve: bool) -> Tensor:
        """Not the paper's. It is least when the actor has the distribution of `a` at s, modes and all, and is quick to fit."""
        a1, a2 = self.actor(s.expand(2, -1, -1))
        if improve:  # move the logged actions up Q, by at most q_step
            slope = torch.autograd.grad(len(s) * self.lower_q(s, a1), a1)[0] * (self.actor.action_scale > 0)
            size = slope.norm(dim=1, keepdim=True)
            a = a + self.q_step * slope / size.clamp(min=size.mean() + 0.01)
            a = a.clamp(self.actor.action_bias - self.actor.action_scale, self.actor.action_bias + self.actor.action_scale)
        return ((a1 - a).norm(dim=1) + (a2 - a).norm(dim=1) - (a1 - a2).norm(dim=1)).mean() / 2

    @leaves_training_alone
    def weigh_critics(self, warm_start: bool) -> None:
        """Not the paper's. Where the log explores, the critics rank actions alike and Q leads. Elsewhere imitation does."""
        self.agreement.lerp_(self.critic_agreement(), 0.2)
        if warm_start or not self.q_step:  # the actor still imitates: how far apart are the log's actions within one mode?
            near, far = (self.probe(1024, 2)[1].diff(dim=1).norm(dim=2).quantile(q) for q in (0.25, 0.75))
            self.logged_spread.copy_(near * (4 * near / (far + 1e-9)).clamp(max=1) ** 2)  # less where there are gaps to fall into
        spreads = (50 * (self.agreement - recipes.AGREE_IN_PART).relu() ** 2).clamp(max=4)
        self.q_step.copy_((spreads * self.logged_spread).clamp(max=0.75 * self.actor.action_scale.norm()))
        if isinstance(self.policy, DeterministicPolicy):
            self.policy.trusts_critics.copy_((self.agreement >= recipes.AGREE_WELL) & (not warm_start))

    def probe(self, states: int, draws: int) -> tuple[Tensor, Tensor]:
        """For measurements: logged states and the actor's actions there, (states, draws, size)."""
        fixed = torch.Generator().manual_seed(0)  # not training's stream
        s = self.states[torch.randint(len(self.states), (states,), generator=fixed)][:, None].expand(-1, draws, -1)
        return s, self.actor(s, torch.randn(states, draws, self.actor.noise_dim, generator=fixed).to(self.device))

    @leaves_training_alone
    def action_spread(self) -> Tensor:
        """The actions' standard deviation over z. At 0, the actor ignores its noise."""
        return self.probe(128, 16)[1].std(dim=1).mean()

    @leaves_training_alone
    def critic_agreement(self) -> Tensor:
        """The correlation of the two critics over the actor's actions at a state."""
        s, a = self.probe(256, 10)
        q1, q2 = (q - q.mean(dim=1, keepdim=True) for q in (self.qf1(s, a), self.qf2(s, a)))
        # Where the log's actions at a state do not vary, or its rewards never do, the critics share only their errors.
        varied = (a.std(dim=1).mean(dim=0) / (0.03 * self.actor.action_scale + 1e-9)).max().clamp(max=1) ** 2
        return F.cosine_similarity(q1, q2).mean() * varied * self.dataset[2].any()


def speed_up(agent: Agent) -> Callable[[bool, bool], dict[str, Tensor]]:
    """Return `agent.update`, made faster where that changes no result. Nothing here is needed to understand the algorithm."""
    speed.tune(agent)
    return graphs.graphed(agent)


def train(args: Args) -> dict[str, Any]:
    """Train, or resume the run in `args.run_dir`, and return the contents of result.json."""
    args, task = recipes.prepare(args)  # checks the flags, and loads the data
    with devices.use(args.cuda, speed.threads(args)) as device:
        torch.manual_seed(args.seed)
        agent = Agent(args, task, device)
        update = speed_up(agent)

        with open_run(args, task, agent) as run:
            for step in run.remaining_steps():
                run.losses.add(update(step % args.policy_frequency == 0, step <= args.warm_start_steps))
                if (args.adaptive_q or args.deterministic) and step in recipes.steps_to_weigh_critics(args):  # not the paper's
                    agent.weigh_critics(step <= args.warm_start_steps)

                if step % args.eval_frequency == 0 or step == args.total_timesteps:
                    row: dict[str, Any] = run.losses.means()  # of all that `update` returned since the last row
                    row |= {"gan/action_spread": agent.action_spread(), "charts/critic_agreement": agent.critic_agreement()}
                    run.log_and_evaluate(row)  # to TensorBoard and progress.csv, with the mean return of agent.policy
                    run.save()

            score = statistics.fmean(run.returns()[-5:])  # the last five evaluations, never the best one
            return run.finish(score, critic_agreement=float(agent.agreement or agent.critic_agreement()))


def main() -> None:
    with plain_errors():
        args = flags.parse(Args, __doc__)
        if args.eval_only:
            evaluate_saved(args, make_policy)
        else:
            train(args)


if __name__ == "__main__":
    main()
