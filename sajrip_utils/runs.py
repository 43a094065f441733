"""A run folder from start to finish: locking it, resuming, saving, stopping on a signal, and the result."""

import copy
import dataclasses
import json
import math
import platform
import signal
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple, Self

import filelock
import torch
from torch import Tensor, nn
from tqdm import tqdm

from d4rl_tasks.errors import UserError
from d4rl_tasks.files import folder_name, write_whole
from d4rl_tasks.tasks import Simulator, Spaces, Task, load_task, normalize
from sajrip_utils import checkpoints, evaluation, logs, settings

RESULT_VERSION = 1
CHECK_LOSSES_EVERY = 100  # updates; reading a loss waits for the device
SCRIPTS = {"implicit": "sajrip_continuous.py", "gaussian": "sajrip_gaussian_ablation.py"}
PACKAGES = ("torch", "numpy", "gymnasium", "gymnasium-robotics", "mujoco", "h5py")


class Waiting(NamedTuple):
    """A row of the logs that lacks its score, and the policy that is being scored."""

    row: dict[str, Any]
    weights: dict[str, Tensor]
    score: Future


class Run:
    """The surroundings of a training loop. `agent` has a `policy`, a `device`, and networks and optimizers as attributes.

    checkpoint.pt is the one record of the run: the logs are rewritten from it on resuming, and evaluations that had
    not ended are done again.
    """

    def __init__(self, args: Any, task: Task, agent: Any) -> None:
        self.args, self.task, self.agent = args, task, agent
        self.dir: Path = args.run_dir.expanduser() if args.run_dir else _new_folder(args)
        self.settings = settings.as_plain_values(args) | {"run_dir": str(self.dir)}
        self.policy = copy.deepcopy(agent.policy).cpu()
        self.step = self.saved_step = 0
        self.rows: list[dict[str, Any]] = []
        self.waiting: deque[Waiting] = deque()
        self.latest: dict[str, Any] = {}  # the last value under each tag
        self.rng: dict[str, Tensor] = {}  # by device type, so that a move to the CPU and back repeats no noise
        self.signal = 0

    def __enter__(self) -> Self:
        args = self.args
        with ExitStack() as cleanup:
            if args.track:
                logs.check_tracking()
            self.camera = cleanup.enter_context(evaluation.open_camera(self.task.simulator)) if args.capture_video else None
            self.dir.mkdir(parents=True, exist_ok=True)
            try:
                cleanup.enter_context(filelock.FileLock(self.dir / ".lock", timeout=0))
            except filelock.Timeout:
                raise UserError(f"another process is using {self.dir}") from None
            unscored = self._resume() if (self.dir / "checkpoint.pt").exists() else self._begin()
            self.was_finished = self.step == args.total_timesteps and not unscored and (self.dir / "result.json").exists()
            if not self.was_finished:
                for number in (signal.SIGINT, signal.SIGTERM):
                    cleanup.callback(signal.signal, number, signal.signal(number, self._on_signal))
                self.logs = logs.Logs(self.dir, self.settings, self.rows, cleanup)
                self.evaluator = evaluation.Evaluator(
                    self.task.simulator, args.eval_episodes, args.seed, args.eval_workers, self.agent.device
                )
                cleanup.callback(self.evaluator.close)
                quiet = {} if sys.stderr.isatty() else {"mininterval": 30, "maxinterval": 60}
                bar = tqdm(initial=self.step, total=args.total_timesteps, unit="update", smoothing=0.01, **quiet)
                self.bar = cleanup.enter_context(bar)
                for row, weights in unscored:
                    self._score(row, weights)
            self.cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self.cleanup.__exit__(*error)
        if error[0] is SystemExit:
            print(f"stopped and saved at update {self.saved_step:,}; resume with --run-dir {self.dir}", file=sys.stderr)

    def _begin(self) -> list:
        for pattern in ("progress.csv", "result.json", "policy.pt2", "events.out.tfevents.*"):
            for path in self.dir.glob(pattern):
                raise UserError(f"{self.dir} holds {path.name} but no checkpoint.pt to resume from; choose another --run-dir")
        self._save()
        print(f"training on {self.agent.device} in {self.dir}", file=sys.stderr)
        return []

    def _resume(self) -> list:
        saved = checkpoints.read(self.dir)
        _check_actor(self.dir, saved, self.policy)
        changed = settings.differences(saved["args"], self.settings)
        if saved["data"]["transitions_sha256"] != self.task.data["transitions_sha256"]:
            changed.append(f"other data ({saved['data']['rows']:,} transitions from {saved['data']['path']})")
        if changed:
            raise UserError(f"{self.dir} holds a run made with {', '.join(changed)}. Match it, or choose another --run-dir.")
        if saved["step"] > self.args.total_timesteps:
            raise UserError(f"{self.dir} is at update {saved['step']}, past --total-timesteps {self.args.total_timesteps}")
        checkpoints.restore_agent(self.agent, saved)
        self.step = self.saved_step = saved["step"]
        self.rows, self.latest, self.rng = saved["rows"], saved["latest"], saved["rng"]
        if self.agent.device.type in self.rng:
            self._generator().set_state(self.rng[self.agent.device.type])
        print(f"resuming on {self.agent.device} in {self.dir} at update {self.step:,}", file=sys.stderr)
        unscored = saved["unscored"]
        last_step = max((row["step"] for row in [*self.rows, *(row for row, _ in unscored)]), default=0)
        if last_step < self.step == self.args.total_timesteps:  # a run that was stopped, and is now told to end there
            unscored.append(self._snapshot())
        return unscored

    def _generator(self) -> torch.Generator:
        on_gpu = self.agent.device.type == "cuda"
        return torch.cuda.default_generators[torch.cuda.current_device()] if on_gpu else torch.default_generator

    def remaining_steps(self) -> Iterator[int]:
        """The numbers of the updates still to do. The first update of a run is number 1."""
        self.clock = self.step, time.perf_counter()
        for step in range(self.step + 1, self.args.total_timesteps + 1):
            yield step
            self.bar.update()
            if self.signal:
                self._save()

    def record(self, step: int, values: dict[str, Tensor]) -> None:
        """Note that update `step` is done, with its values for the logs."""
        self.step = step
        self.latest |= values
        if step % CHECK_LOSSES_EVERY == 0:
            self._read_latest()
            self._collect(may_wait=len(self.waiting))

    def save_and_evaluate(self, values: dict[str, Tensor]) -> None:
        self.latest |= values
        self._read_latest()
        self.latest["charts/SPS"] = (self.step - self.clock[0]) / (time.perf_counter() - self.clock[1])
        snapshot = self._snapshot()
        self._save(snapshot)
        self._score(*snapshot)
        self.clock = self.step, time.perf_counter()

    def _snapshot(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        weights = {name: tensor.to("cpu", copy=True) for name, tensor in self.agent.policy.state_dict().items()}
        return {"step": self.step, "time": time.time()} | self.latest, weights

    def _score(self, row: dict[str, Any], weights: dict[str, Tensor]) -> None:
        self.policy.load_state_dict(weights)
        self.waiting.append(Waiting(row, weights, self.evaluator.submit(self.policy, row["step"])))
        self._collect(may_wait=2 * self.evaluator.workers)

    def _collect(self, may_wait: int) -> None:
        """Log the evaluations that have ended, in order, and wait until at most `may_wait` are left."""
        while self.waiting and (self.waiting[0].score.done() or len(self.waiting) > may_wait):
            try:
                episodic_return = self.waiting[0].score.result()
            except BrokenExecutor:
                if self.signal:  # a scheduler signals the workers too
                    self._save()
                raise UserError(f"an evaluation worker was killed; resume with --run-dir {self.dir}") from None
            score = normalize(episodic_return, self.task.reference)
            self.rows.append(
                self.waiting.popleft().row | {"eval/episodic_return": episodic_return, "eval/normalized_score": score}
            )
            self.logs.add(self.rows[-1])
            self.bar.set_postfix_str(describe(episodic_return, score), refresh=False)

    def _read_latest(self) -> None:
        self.latest = {tag: float(value) for tag, value in self.latest.items()}
        for tag, value in self.latest.items():
            if not math.isfinite(value):
                raise self._diverged(f"{tag} is {value}")

    def _diverged(self, symptom: str) -> UserError:
        return UserError(
            f"{symptom} at update {self.step:,}. The likely cause is a learning rate that is too high, or very large "
            f"rewards or states. {self.dir} keeps the checkpoint of update {self.saved_step:,}."
        )

    def _on_signal(self, number: int, frame: object) -> None:
        """Stop now if the checkpoint is up to date. Otherwise the update in hand ends first, and _save stops the run."""
        self.signal = number
        if self.step == self.saved_step:
            sys.exit(128 + number)

    def _save(self, *unscored: tuple) -> None:
        self._read_latest()
        state = checkpoints.agent_state(self.agent)
        if not all(tensor.isfinite().all() for weights in state["networks"].values() for tensor in weights.values()):
            raise self._diverged("a network's weights are not finite")
        self.rng[self.agent.device.type] = self._generator().get_state()
        state |= {"step": self.step, "rng": self.rng, "rows": self.rows, "latest": self.latest, "args": self.settings}
        state |= {"unscored": [*((row, weights) for row, weights, _ in self.waiting), *unscored], "actor": self.policy.actor.kind}
        state |= {"data": self.task.data, "spaces": dataclasses.asdict(self.task.spaces), "reference": self.task.reference}
        state |= {"simulator": dataclasses.asdict(self.task.simulator) if self.task.simulator else None}
        checkpoints.write(self.dir, state)
        (self.dir / "result.json").unlink(missing_ok=True)  # a finished run is being extended
        self.saved_step = self.step
        if self.signal:
            sys.exit(128 + self.signal)

    def finish(self) -> None:
        """Wait for the last evaluations, export the policy, and write result.json last of all."""
        self.policy.load_state_dict(self.agent.policy.state_dict())
        if not self.was_finished:
            self._collect(may_wait=0)
            self.bar.close()
            self._save()
            checkpoints.export_policy(self.dir, self.policy, self.task.spaces.state_dim)
            write_whole(self.dir / "result.json", json.dumps(self._result(), indent=2).encode() + b"\n")
        if self.camera:
            evaluation.record_video(self.policy, self.camera, self.dir, self.args.seed, self.step)
        result, data = self._result(), self.task.data
        print(f"learned policy: {describe(result['episodic_return'], result['normalized_score'])}")
        print(f"dataset:        {describe(data['episodic_return'], data['normalized_score'])}")
        print(f"results in {self.dir}")

    def _result(self) -> dict[str, Any]:
        returns = [row["eval/episodic_return"] for row in self.rows[-5:]]
        episodic_return = statistics.fmean(returns) if self.task.simulator else None
        device = self.agent.device
        return {
            "format_version": RESULT_VERSION,
            "episodic_return": episodic_return,
            "normalized_score": normalize(episodic_return, self.task.reference),
            "actor": self.policy.actor.kind,
            "args": self.settings,
            "data": self.task.data,
            "versions": {"python": platform.python_version()} | {package: version(package) for package in PACKAGES},
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        }


def _new_folder(args: Any) -> Path:
    """Make the default folder. Of two runs that start in the same second, one takes the next second's name."""
    name, second = folder_name(f"{args.env_id}__{args.exp_name}__{args.seed}"), int(time.time())
    Path("runs").mkdir(exist_ok=True)
    while True:
        try:
            (folder := Path("runs", f"{name}__{second}")).mkdir()
            return folder
        except FileExistsError:
            second += 1


def describe(episodic_return: float | None, score: float | None) -> str:
    if episodic_return is None:
        return "no score"
    return f"return {episodic_return:.1f}" + ("" if score is None else f", normalized score {score:.1f}")


def _check_actor(run_dir: Path, saved: dict[str, Any], policy: Any) -> None:
    if saved["actor"] != policy.actor.kind:
        raise UserError(f"{run_dir} holds a run of {SCRIPTS[saved['actor']]}, which has the {saved['actor']} actor")


def load_policy(run_dir: Path, make_policy: Callable[[Spaces], nn.Module]) -> tuple[Any, dict[str, Any]]:
    """The policy of a run's checkpoint, on the CPU, and the checkpoint."""
    saved = checkpoints.read(run_dir)
    policy = make_policy(Spaces(**saved["spaces"]))
    _check_actor(run_dir, saved, policy)
    policy.load_state_dict(saved["networks"]["policy"])
    return policy, saved


def load_data(saved: dict[str, Any], dataset_path: Path | None = None) -> Task:
    """The task that a checkpoint was trained on. `dataset_path` is for data that has moved since."""
    args, data = saved["args"], saved["data"]
    task = load_task(args["env_id"], dataset_path or (args["dataset_path"] and Path(data["path"])), args["original_d4rl"])
    if task.data["transitions_sha256"] != data["transitions_sha256"]:
        raise UserError(f"{task.data['path']} does not hold the data that the run was trained on")
    return task


def evaluate_saved(args: Any, make_policy: Callable[[Spaces], nn.Module]) -> None:
    """--eval-only: print the score of a run's checkpoint. It needs no dataset, and writes nothing but a video."""
    if args.run_dir is None:
        raise UserError("--eval-only needs the --run-dir of a run")
    run_dir = args.run_dir.expanduser()
    policy, saved = load_policy(run_dir, make_policy)
    if saved["simulator"] is None:
        raise UserError(f"{run_dir} was trained without a simulator, so there is nothing to evaluate it in")
    simulator, step = Simulator(**saved["simulator"]), saved["step"]
    if args.capture_video:
        with evaluation.open_camera(simulator) as camera:
            evaluation.record_video(policy, camera, run_dir, args.seed, step)
    episodic_return = evaluation.mean_return(policy, simulator, args.eval_episodes, args.seed, step)
    score = describe(episodic_return, normalize(episodic_return, saved["reference"]))
    print(f"{simulator.env_id} after {step:,} updates, over {args.eval_episodes} episodes: {score}")
