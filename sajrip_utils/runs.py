"""A run folder while it trains: resuming, counting the updates, saving, and finishing."""

import dataclasses
import math
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from d4rl_tasks import Task, UserError
from sajrip_utils import agent_state, checkpoints, export, folders, logs, results, settings, video
from sajrip_utils.evaluator import Evaluator
from sajrip_utils.protocols import Agent, Args, Checkpoint
from sajrip_utils.stopping import Stop

CHECK_LOSSES_EVERY = 100  # updates; reading a loss waits for the device


@contextmanager
def open_run(args: Args, task: Task, agent: Agent) -> Iterator["Run"]:
    with ExitStack() as cleanup:
        run = Run(args, task, agent, cleanup)
        try:
            yield run
        except SystemExit:
            cleanup.close()
            print(f"stopped and saved at update {run.saved['step']:,}; resume with --run-dir {run.dir}", file=sys.stderr)
            raise


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[torch.cuda.current_device()] if device.type == "cuda" else torch.default_generator


def _resume(saved: Checkpoint, args: Args, agent: Agent) -> None:
    agent_state.restore(agent, saved)
    if agent.device.type in saved["rng"]:  # kept by device type, so that a move to the CPU and back repeats no noise
        _generator(agent.device).set_state(saved["rng"][agent.device.type])
    if saved["step"] < args.total_timesteps and saved["step"] % args.eval_frequency:
        # If it had ended here, off the schedule, it has an evaluation that a run straight through would not have.
        saved["rows"] = [row for row in saved["rows"] if row["step"] != saved["step"]]
        saved["unscored"] = [(row, weights) for row, weights in saved["unscored"] if row["step"] != saved["step"]]


class Run:
    """checkpoint.pt is the one record: on resuming the logs are rewritten from it, and unfinished evaluations are redone."""

    def __init__(self, args: Args, task: Task, agent: Agent, cleanup: ExitStack) -> None:
        self.args, self.task, self.agent = args, task, agent
        agent_state.check(agent)
        if args.track:
            logs.check_tracking()
        self.camera = cleanup.enter_context(video.open_camera(task.simulator)) if args.capture_video else None
        self.dir, kind = folders.claim(args, cleanup), str(agent.policy.get_submodule("actor").kind)
        self.saved: Checkpoint = {"step": 0, "rng": {}, "rows": [], "unscored": [], "sums": {}, "scripts": [], "cpu_seconds": 0.0}
        if begun := checkpoints.read_if_begun(self.dir):
            folders.check_actor(self.dir, begun, kind)
            folders.check_same_run(self.dir, begun, args, task)
            _resume(begun, args, agent)
            self.saved = begun
        self.step = self.saved["step"]
        self.was_finished = self.step == args.total_timesteps and (self.dir / "result.json").exists()
        self.saved |= {
            "args": settings.as_plain_values(args) | {"run_dir": str(self.dir)},
            "actor": kind,
            "data": folders.data_record(self.dir, begun, task) if begun else task.data,
            "spaces": dataclasses.asdict(task.spaces),
            "reference": task.reference,
            "simulator": dataclasses.asdict(task.simulator) if task.simulator else None,
        }
        self.losses = logs.Means(self.saved["sums"])
        self.evaluator = Evaluator(args, task, agent.policy, agent.device)
        cleanup.callback(self.evaluator.close)
        self.rows = self.saved["rows"]
        if self.was_finished:
            return
        if self.step < args.total_timesteps:
            self.saved["scripts"] = sorted({*self.saved["scripts"], *settings.code_hashes(agent)})
        self.stop = Stop(lambda: self.step == self.saved["step"], cleanup)
        for row, weights in self.saved["unscored"]:
            self.evaluator.submit(row, weights)
        self.save()  # before the logs change: the files of an earlier end go now
        start = (
            f"resuming on {agent.device} in {self.dir} at update {self.step:,}"
            if begun
            else f"training on {agent.device} in {self.dir}"
        )
        print(start, file=sys.stderr)
        self.logs = logs.Logs(self.dir, self.saved["args"], self.rows, cleanup)
        self.rows = self.logs.rows
        quiet = {} if sys.stderr.isatty() else {"mininterval": 30, "maxinterval": 60}
        self.bar = cleanup.enter_context(
            tqdm(initial=self.step, total=args.total_timesteps, unit="update", smoothing=0.01, **quiet)
        )

    def remaining_steps(self) -> Iterator[int]:
        """The numbers of the updates still to do, from 1. Between two, it logs the scores that have come and heeds Ctrl-C."""
        self.clock = self.step, time.perf_counter(), time.process_time()
        for step in range(self.step + 1, self.args.total_timesteps + 1):
            self.step = step
            yield step
            self.bar.update()
            if self.stop.signal:
                self.save()
            if step % self.args.eval_frequency == 0:
                self.losses.sums.clear()
                self._log_scores()
                self.clock = step, time.perf_counter(), time.process_time()
            elif step % CHECK_LOSSES_EVERY == 0:
                self._check_finite(self.losses.means())
                self._log_scores()

    def log_and_evaluate(self, values: dict[str, Any]) -> None:
        """Add a row to the logs, with the score of the policy as it is now. The row appears when its episodes have ended."""
        row = {tag: float(value) for tag, value in values.items()}
        self._check_finite(row)
        if updates := self.step - self.clock[0]:
            row["charts/SPS"] = updates / (time.perf_counter() - self.clock[1])
            if self.saved["cpu_seconds"] is not None:
                self.saved["cpu_seconds"] += time.process_time() - self.clock[2]
        self.evaluator.submit({"step": self.step, "time": time.time()} | row, self.agent.policy.state_dict())

    def _log_scores(self, wait: bool = False) -> None:
        for row in self.evaluator.scored_rows(wait):
            self.logs.add(row)
            self.bar.set_postfix_str(row.get(logs.FAULT) or results.describe(row[logs.RETURN], row[logs.SCORE]), refresh=False)

    def _check_finite(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            if not math.isfinite(value):
                raise UserError(
                    f"{name} is {value} at update {self.step:,}. The likely cause is a learning rate that is too high, or very "
                    f"large rewards or states. {self.dir} keeps the checkpoint of update {self.saved['step']:,}."
                )

    def save(self) -> None:
        state = agent_state.take(self.agent)
        weights: list[Tensor] = [
            tensor for net in state["networks"].values() for tensor in net.values() if torch.is_tensor(tensor)
        ]
        self._check_finite(self.losses.means() | {"the sum of the weights": float(sum(tensor.sum() for tensor in weights))})
        self.saved["rng"][self.agent.device.type] = _generator(self.agent.device).get_state()
        sums = self.losses.state() if self.step % self.args.eval_frequency else {}
        unscored = [(row, weights) for row, weights, _ in self.evaluator.waiting]
        checkpoint = self.saved | {"step": self.step, "rows": self.rows, "sums": sums, "unscored": unscored} | state
        checkpoints.write(self.dir, checkpoint)
        self.saved = checkpoint
        self.stop.exit_if_asked()

    def returns(self) -> list[float]:
        """The mean return of each evaluation, once all have ended. NaN where it failed, or there is no simulator."""
        if not self.was_finished:
            self._log_scores(wait=True)
            if not self.rows or self.rows[-1]["step"] < self.step:  # it was stopped, and is now told to end there
                self.log_and_evaluate(self.losses.means())
                self._log_scores(wait=True)
        return [math.nan if row[logs.RETURN] is None else row[logs.RETURN] for row in self.rows]

    def finish(self, score: float, critic_agreement: float) -> results.Result:
        """Export the policy, write result.json last of all, and return its contents."""
        policy = self.evaluator.holding(self.agent.policy.state_dict())
        if not self.was_finished:
            self.bar.close()
            self.save()
            export.export_policy(self.dir, policy, self.task.spaces.state_dim)
            results.write(self.dir, self.saved, self.task, policy, self.agent.device, score, critic_agreement)
        result = results.read(self.dir)
        results.print_closing_lines(result, self.dir)
        if result.get(logs.FAULT):
            raise UserError(
                f"{self.args.env_id}: {result[logs.FAULT]}. The policy and the rest of the run are saved; "
                f"once that is mended, --eval-only --run-dir {self.dir} scores it."
            )
        if self.camera:
            video.record(policy, self.camera, self.dir, self.args, self.step)
        return result
