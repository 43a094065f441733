"""Scoring snapshots of a policy while training goes on: in worker processes where cores are spare, or else in this one."""

import copy
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor, Future
from typing import NamedTuple

import loky
import torch
from torch import Tensor, nn

from d4rl_tasks import Task, machine
from d4rl_tasks.tasks import normalize
from sajrip_utils import devices, evaluation
from sajrip_utils.logs import FAULT, RETURN, SCORE
from sajrip_utils.protocols import Args, Row

WORKER_BYTES = 0.5e9
MOST_WORKERS = 16


class Waiting(NamedTuple):
    """A row of the logs that lacks its score, and the policy that is being scored."""

    row: Row
    weights: dict[str, Tensor]
    score: Future | None  # None if no worker has it


def spare_workers(device: torch.device) -> int:
    """One for each core that training leaves idle, in at most half of the free memory."""
    spare = min(MOST_WORKERS, machine.cores() - (torch.get_num_threads() if device.type == "cpu" else 1))
    return min(spare, int(machine.free_memory() / 2 / WORKER_BYTES)) if spare > 0 else 0


def _start_worker(trainer: int) -> None:
    """Leave Ctrl-C and a scheduler's SIGTERM to the trainer, and end when it ends, even if it was killed."""

    def follow_trainer() -> None:
        while os.getppid() == trainer:
            time.sleep(0.2)
        os._exit(0)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=follow_trainer, daemon=True).start()


class Evaluator:
    def __init__(self, args: Args, task: Task, policy: nn.Module, device: torch.device) -> None:
        self.args, self.task = args, task
        self.policy = copy.deepcopy(policy).cpu().eval().requires_grad_(False)
        self.waiting: deque[Waiting] = deque()
        self.workers = 0
        if task.simulator and not multiprocessing.current_process().daemon:  # a worker of a sweep's Pool may start none
            self.workers = spare_workers(device) if args.eval_workers is None else args.eval_workers
        self.pool = self._new_pool() if self.workers else None
        evaluation.cached_env.cache_clear()  # in a notebook, the env may have been changed since the last run

    def _new_pool(self) -> loky.ProcessPoolExecutor:
        return loky.ProcessPoolExecutor(self.workers, initializer=_start_worker, initargs=(os.getpid(),))

    def holding(self, weights: dict[str, Tensor]) -> nn.Module:
        self.policy.load_state_dict(weights)
        return self.policy

    def _job(self, row: Row) -> tuple:
        return self.task.simulator, self.args.eval_episodes, self.args.seed, row["step"], self.args.max_episode_steps

    def submit(self, row: Row, weights: dict[str, Tensor]) -> None:
        weights = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
        score: Future | None = None
        if self.pool:
            job = evaluation.mean_return, copy.deepcopy(self.holding(weights)), *self._job(row)
            try:
                score = self.pool.submit(*job)
            except BrokenExecutor:  # an earlier episode took its worker down
                self.pool = self._new_pool()
                score = self.pool.submit(*job)
        self.waiting.append(Waiting(row, weights, score))

    def _mean_return(self, waiting: Waiting) -> float | None:
        if waiting.score and self.pool:
            error = waiting.score.exception()
            if error is None:
                return waiting.score.result()
            if isinstance(error, loky.process_executor.TerminatedWorkerError):
                raise evaluation.SimulatorFault("the process that ran the env crashed or was killed")
            if isinstance(error, evaluation.SimulatorFault) and not isinstance(error, evaluation.CannotBuild):
                raise error
            print(f"evaluating in this process, since a worker cannot: {devices.reason(error)}", file=sys.stderr)
            self.close()
        return evaluation.mean_return(self.holding(waiting.weights), *self._job(waiting.row)) if self.task.simulator else None

    def scored_rows(self, wait: bool) -> Iterator[Row]:
        """The rows whose evaluation has ended, in order. It waits for all if told to, and else only if many are waiting."""
        while self.waiting:
            first = self.waiting[0]
            if first.score and not first.score.done() and not wait and len(self.waiting) <= 2 * self.workers:
                return
            try:
                episodic_return = self._mean_return(first)
                yield first.row | {RETURN: episodic_return, SCORE: normalize(episodic_return, self.task.reference)}
            except evaluation.SimulatorFault as fault:
                yield first.row | {RETURN: None, SCORE: None, FAULT: str(fault)}
            self.waiting.popleft()

    def close(self) -> None:
        if self.pool:
            self.pool.shutdown(kill_workers=True)
            self.pool = None
