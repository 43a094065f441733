"""The paper's eight-Gaussian toy (appendices D.1 and F): five ways to clone a behaviour that has several modes.

A point's x is the state and its y the action, so most states have two good actions. The models differ in two ways:

                            conditional matching    joint matching
    implicit generator      CGAN                    GAN
    Gaussian generator      G-CGAN                  G-GAN
    autoencoder             CVAE

    python toy_eight_gaussian.py
    python toy_eight_gaussian.py --models GAN G-GAN --gan-epochs 500

It writes Figures 1 and 2, the samples, and result.json with three measures of each model.
From Python, or with this file pasted into a notebook, call `train(Args(...))`.
"""

import dataclasses
import json
import math
import multiprocessing
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import loky
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm, trange

Name = Literal["CVAE", "CGAN", "G-CGAN", "GAN", "G-GAN"]
Step = Callable[[Tensor, Tensor], dict[str, Tensor]]  # trains on a batch of states and actions, and returns its losses

RADIUS = math.sqrt(2)
CENTRES = np.array([(RADIUS, 0), (-RADIUS, 0), (0, RADIUS), (0, -RADIUS), (1, 1), (1, -1), (-1, 1), (-1, -1)])
POINTS, BATCH_SIZE, HIDDEN, NOISE_DIM = 2000, 100, 100, 50
FIGURES = {"figure1": ("Truth", "CVAE", "G-CGAN", "CGAN", "GAN"), "figure2": ("Truth", "CGAN", "G-CGAN", "GAN", "G-GAN")}


@dataclass
class Args:
    run_dir: Path | None = None
    """an empty or new folder to write to; None is runs/eight-gaussian__{exp_name}__{seed}__{time}"""
    exp_name: str = Path(globals().get("__file__", "notebook")).stem
    """the name of this experiment"""
    seed: int = 0
    """seed of the data and of each model"""
    cuda: bool = True
    """train on the GPU if there is one"""
    models: tuple[Name, ...] = ("CGAN", "GAN", "G-CGAN", "G-GAN", "CVAE")
    """the models to train"""
    gan_epochs: int = 2000
    """passes over the data for each GAN"""
    cvae_epochs: int = 1200
    """passes over the data for the CVAE"""
    learning_rate: float = 2e-4
    """learning rate of every network"""


class UserError(ValueError):
    """Settings that cannot work. The command line shows it without a traceback."""


def eight_gaussians(rng: np.random.Generator, points: int = POINTS) -> np.ndarray:
    """Algorithm 3: a uniformly drawn centre, plus noise of variance 2e-4."""
    return rng.normal(rng.choice(CENTRES, points), math.sqrt(2e-4))


def network(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Linear(inputs, HIDDEN), nn.BatchNorm1d(HIDDEN), nn.ReLU()),
        *(nn.Linear(HIDDEN, HIDDEN // 2), nn.BatchNorm1d(HIDDEN // 2), nn.ReLU()),
        nn.Linear(HIDDEN // 2, outputs),
    )


class ImplicitGenerator(nn.Module):
    """Noise goes in beside the state, so the actions can take any distribution. It is also the CVAE's decoder."""

    def __init__(self) -> None:
        super().__init__()
        self.net = network(1 + NOISE_DIM, 1)

    def forward(self, s: Tensor, z: Tensor | None = None) -> Tensor:
        if z is None:
            z = torch.randn(len(s), NOISE_DIM, device=s.device)
        return self.net(torch.cat([s, z], dim=1))


class GaussianGenerator(nn.Module):
    """Noise is added after the network, so the actions at a state have one mode."""

    def __init__(self) -> None:
        super().__init__()
        self.net = network(1, 2)

    def forward(self, s: Tensor) -> Tensor:
        mean, log_std = self.net(s).chunk(2, dim=1)
        return mean + log_std.clamp(-20, 2).exp() * torch.randn_like(mean)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """One gradient step. Gradients are computed only for the parameters that this optimizer owns."""
    optimizer.zero_grad()
    loss.backward(inputs=[parameter for group in optimizer.param_groups for parameter in group["params"]])
    optimizer.step()


def gan_step(generator: nn.Module, states: Tensor, joint: bool, lr: float) -> Step:
    discriminator = nn.Sequential(
        *(nn.Linear(2, HIDDEN), nn.LeakyReLU(0.1), nn.Linear(HIDDEN, HIDDEN // 2), nn.LeakyReLU(0.1)),
        nn.Linear(HIDDEN // 2, 1),  # a logit
    ).to(states.device)
    g_optimizer = torch.optim.Adam(generator.parameters(), lr, betas=(0.5, 0.999), fused=True)
    d_optimizer = torch.optim.Adam(discriminator.parameters(), lr, betas=(0.5, 0.999), fused=True)

    def step(s: Tensor, a: Tensor) -> dict[str, Tensor]:
        if joint:  # match p(s, a): the fake pairs get states of their own, drawn afresh from the data
            s_fake = states[torch.randint(len(states), (len(s),), device=s.device)]
        else:  # match p(a | s): each fake pair has the state of a real pair
            s_fake = s
        real, fake = torch.cat([s, a], dim=1), torch.cat([s_fake, generator(s_fake)], dim=1)

        real_logits, fake_logits = discriminator(torch.cat([real, fake.detach()])).chunk(2)
        d_loss = -(F.logsigmoid(real_logits) + F.logsigmoid(-fake_logits)).mean()  # -log D(real) - log(1 - D(fake))
        descend(d_optimizer, d_loss)

        g_loss = -F.logsigmoid(discriminator(fake)).mean()  # -log D(fake)
        descend(g_optimizer, g_loss)
        return {"discriminator_loss": d_loss, "generator_loss": g_loss}

    return step


def cvae_step(decoder: nn.Module, device: str, lr: float) -> Step:
    encoder = network(2, 2 * NOISE_DIM).to(device)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr, fused=True)

    def step(s: Tensor, a: Tensor) -> dict[str, Tensor]:
        mean, log_std = encoder(torch.cat([s, a], dim=1)).chunk(2, dim=1)
        log_std = log_std.clamp(-20, 2)
        std = log_std.exp()
        reconstruction_loss = F.mse_loss(decoder(s, mean + std * torch.randn_like(std)), a)
        kl = ((mean**2 + std**2 - 1) / 2 - log_std).sum(dim=1).mean()  # from N(0, I): Kingma and Welling's closed form
        descend(optimizer, reconstruction_loss + kl)
        return {"reconstruction_loss": reconstruction_loss, "kl": kl}

    return step


def batches(data: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    for batch in data[torch.randperm(len(data), device=data.device)].split(BATCH_SIZE):
        yield batch[:, :1], batch[:, 1:]


def fit(name: Name, args: Args, device: str, run_dir: Path, points: np.ndarray, test_states: np.ndarray) -> np.ndarray:
    """Fit one model to the points, and return a (state, action) sample at each test state."""
    torch.set_num_threads(1)  # the networks are too small to share out; the models train side by side instead
    torch.manual_seed(args.seed)
    data = torch.tensor(points, dtype=torch.float32, device=device)
    generator = (GaussianGenerator() if name.startswith("G-") else ImplicitGenerator()).to(device)
    if name == "CVAE":
        step, epochs = cvae_step(generator, device, args.learning_rate), args.cvae_epochs
    else:
        step, epochs = gan_step(generator, data[:, :1], name in ("GAN", "G-GAN"), args.learning_rate), args.gan_epochs

    with SummaryWriter(str(run_dir / name)) as writer:
        for epoch in trange(1, epochs + 1, desc=name, position=args.models.index(name), leave=False, disable=None):
            for s, a in batches(data):
                losses = step(s, a)
            if epoch % 10 == 0 or epoch == epochs:
                for tag, loss in losses.items():
                    writer.add_scalar(f"losses/{tag}", loss.item(), epoch)

    with torch.no_grad():
        actions = generator.eval()(torch.tensor(test_states[:, None], dtype=torch.float32, device=device))
    return np.column_stack([test_states, actions.cpu().numpy()])


def measure(at_training_states: np.ndarray, at_new_states: np.ndarray) -> dict[str, float]:
    near = np.linalg.norm(at_training_states[:, None] - CENTRES, axis=2) <= 0.15  # (samples, centres)
    return {
        "modes": int((near.mean(axis=0) >= 0.02).sum()),
        "near_centre": float(near.any(axis=1).mean()),
        "circle_distance": float(np.abs(np.linalg.norm(at_new_states, axis=1) - RADIUS).mean()),
    }


def draw(samples: dict[str, np.ndarray], path: Path) -> None:
    """A kernel density estimate of each sample, all with one bandwidth and on the same axes."""
    from matplotlib.figure import Figure  # imported here, so that the training processes need not load them
    from scipy.ndimage import gaussian_filter

    edges, bandwidth = np.linspace(-2, 2, 201), 0.08
    grid = (edges[1:] + edges[:-1]) / 2
    figure = Figure(figsize=(2.7 * len(samples) + 0.3, 3.5), layout="constrained")
    panels = figure.subplots(1, len(samples), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (name, points) in zip(panels, samples.items(), strict=True):
        counts = np.histogram2d(points[:, 0], points[:, 1], [edges, edges])[0]
        density = gaussian_filter(counts, bandwidth / (edges[1] - edges[0]), mode="constant")
        shade = np.sqrt(density / max(density.max(), 1e-12))  # the root keeps thin stretches visible
        axes.contourf(grid, grid, shade.T, levels=np.linspace(0.08, 1, 13), cmap="Blues", vmin=-0.15)
        axes.plot(*CENTRES.T, "+", color="tab:orange", markersize=5)
        axes.set(aspect="equal", xlabel="state", xticks=[-1, 0, 1], yticks=[-1, 0, 1])
        axes.set_title(name, fontsize=15)
    panels[0].set_ylabel("action")
    for suffix in (".png", ".pdf"):
        figure.savefig(path.with_suffix(suffix), dpi=150)


def start_worker(lock: object) -> None:
    tqdm.set_lock(lock)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the main process ends the workers


def choose_device(cuda: bool) -> str:
    if not (cuda and torch.cuda.device_count()):
        return "cpu"
    try:
        torch.ones(1, device="cuda").item()  # fails if the driver or the GPU is too old for this build of torch
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"torch cannot use this machine's GPU; --no-cuda trains on the CPU. {error}") from error
    return "cuda"


def train(args: Args) -> dict:
    """Fit the models side by side, write the run folder, and return the contents of result.json."""
    args = dataclasses.replace(args, models=tuple(dict.fromkeys(args.models)))
    if not args.models or not set(args.models) <= set(get_args(Name)):
        raise UserError(f"--models takes one or more of {', '.join(get_args(Name))}")
    if not (min(args.gan_epochs, args.cvae_epochs) >= 1 and 0 < args.learning_rate <= 1 and 0 <= args.seed < 2**32):
        raise UserError("epochs must be at least 1, --learning-rate in (0, 1] and --seed in [0, 2^32)")
    run_dir = Path(args.run_dir or f"runs/eight-gaussian__{args.exp_name}__{args.seed}__{int(time.time())}").expanduser()
    if run_dir.is_file() or any(run_dir.glob("*")):
        raise UserError(f"{run_dir} is not empty; choose another --run-dir")
    device = choose_device(args.cuda)
    settings = dataclasses.asdict(args) | {"run_dir": str(run_dir), "models": list(args.models)}
    with SummaryWriter(str(run_dir)) as writer:
        writer.add_text("hyperparameters", "|param|value|\n|-|-|\n" + "\n".join(f"|{k}|{v}|" for k, v in settings.items()))

    rng = np.random.default_rng(args.seed)
    points = eight_gaussians(rng)
    test_states = np.concatenate([points[:, 0], rng.uniform(-1.5, 1.5, POINTS)])  # the training states, then new ones

    # Unlike the standard library's, loky's pool can run a notebook's functions, and its count heeds a container's CPU quota.
    workers, lock = min(len(args.models), loky.cpu_count()), multiprocessing.get_context("spawn").RLock()
    pool = loky.ProcessPoolExecutor(workers, initializer=start_worker, initargs=(lock,))
    try:
        jobs = {name: pool.submit(fit, name, args, device, run_dir, points, test_states) for name in args.models}
        samples: dict = {name: job.result() for name, job in jobs.items()}
    finally:
        pool.shutdown(kill_workers=True)

    results = {name: measure(sample[:POINTS], sample[POINTS:]) for name, sample in samples.items()}
    samples["Truth"] = points
    np.savez(run_dir / "samples.npz", **samples)
    for figure, names in FIGURES.items():
        draw({name: samples[name] for name in names if name in samples}, run_dir / figure)
    result = {"format_version": 1, "models": results, "args": settings}
    (run_dir / "result.json").write_text(json.dumps(result, indent=2) + "\n")

    print("model   modes  near a centre  distance from the circle")
    for name, row in results.items():
        print(f"{name:<7} {row['modes']}/8    {row['near_centre']:<14.1%} {row['circle_distance']:.3f}")
    print(f"figures and result.json in {run_dir}")
    return result


def main() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        train(tyro.cli(Args, description=__doc__))
    except UserError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__" and "__file__" in globals():  # a notebook has no file, and its command line is not ours
    main()
