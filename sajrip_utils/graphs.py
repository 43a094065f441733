"""Replaying whole updates from CUDA graphs, for as long as that gives what the plain update gives."""

import copy
import pickle
import random
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch

from d4rl_tasks import UserError
from sajrip_utils import agent_state, branches, devices
from sajrip_utils.protocols import Agent, Update
from sajrip_utils.watch import Watch

LONG_RUN = 2_000  # updates
CHECKED_UPDATES = 3
# A change on the agent costs new captures. The first updates, a resume and the end of the warm start make a few.
FREE_CHANGES, UPDATES_PER_CHANGE = 10, 1_000


def wanted(asked: bool | None, device: torch.device, updates: int) -> bool:
    if asked and device.type != "cuda":
        raise UserError("--cuda-graphs needs a CUDA device")
    return device.type == "cuda" and updates >= LONG_RUN if asked is None else asked


def graphed(agent: Agent) -> Update:
    """`agent.update`, from graphs where they are wanted. The next call may overwrite the tensors that it returns."""
    return Replayer(agent) if wanted(agent.args.cuda_graphs, agent.device, agent.args.total_timesteps) else agent.update


class Replayer:
    """One graph for each combination of the update's arguments. Each call is exactly one update.

    A replay runs no Python. So a graph is captured only after a plain update that changed nothing but the contents of
    tensors, and all graphs are dropped as soon as anything else changes.
    """

    def __init__(self, agent: Agent) -> None:
        self.agent = agent
        self.watch: Watch | None = Watch(agent)  # None once graphs are given up
        self.replays: dict[tuple, Callable[[], Any] | None] = {}  # None after the plain update, until the capture
        self.stream, *self.branches = (torch.cuda.Stream() for _ in range(1 + branches.STREAMS))
        self.updates = self.changes = 0

    def __call__(self, *mode: Any) -> Any:
        self.updates += 1
        if self.watch and (name := self.watch.changed()):
            self.replays.clear()
            self.changes += 1
            if self.changes > FREE_CHANGES + self.updates // UPDATES_PER_CHANGE:
                self._give_up(f"{name} keeps changing, and a replay would freeze it")
        if self.watch and mode in self.replays and not self.replays[mode]:
            try:
                self.replays[mode] = self._capture(mode)
                if name := self.watch.changed():
                    raise UserError(f"the check cannot put {name} back in place")
            except Exception as error:  # capture fails in many ways. A fault of the update's own recurs below.
                self._give_up(str(error) if isinstance(error, UserError) else f"capture failed with {devices.reason(error)}")
        replay = self.replays.setdefault(mode, None)
        return replay() if replay else self.agent.update(*mode)

    def _capture(self, mode: tuple) -> Callable[[], Any]:
        try:
            return _checked_replay(self.agent, mode, self.stream, self.branches)
        except Exception as error:  # as when a changed script launches kernels of its own, which no branch waits for
            why = devices.reason(error).removeprefix("UserError: ")
        replay, self.branches = _checked_replay(self.agent, mode, self.stream, []), []
        print(f"going on without branches in the CUDA graphs: {why}", file=sys.stderr)
        return replay

    def _give_up(self, why: str) -> None:
        print(f"going on without CUDA graphs: {why}", file=sys.stderr)
        self.watch, self.replays = None, {}


def _checked_replay(agent: Agent, mode: tuple, stream: torch.cuda.Stream, others: list[torch.cuda.Stream]) -> Callable[[], Any]:
    """Replays must equal plain updates to the last bit: a resumed run has plain ones where the whole run had replays."""

    def trial(update: Callable[[], Any]) -> Any:
        with agent_state.kept(agent):
            logs = [{tag: torch.as_tensor(value).clone() for tag, value in update().items()} for _ in range(CHECKED_UPDATES)]
            return logs, copy.deepcopy(agent_state.take(agent)["networks"])

    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream):  # the plain updates also prepare the libraries for a capture on this stream
            expected = trial(lambda: agent.update(*mode))
            with agent_state.kept(agent):
                replay = _captured(agent, mode, stream, others)
            replayed = trial(replay)
    finally:
        torch.cuda.synchronize()
    try:
        torch.testing.assert_close(replayed, expected, rtol=0, atol=0, equal_nan=True)
    except AssertionError:
        raise UserError("replayed updates differ from plain ones") from None
    return replay


def _host_streams() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))


def _captured(agent: Agent, mode: tuple, stream: torch.cuda.Stream, others: list[torch.cuda.Stream]) -> Callable[[], Any]:
    graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[torch.cuda.current_device()]
    spare, host_streams = generator.clone_state(), _host_streams()
    try:
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            with branches.Branches(others) if others else nullcontext():
                logs = agent.update(*mode)
    except Exception:
        generator.graphsafe_set_state(spare)  # a failed capture can leave the generator refusing every draw
        raise
    if _host_streams() != host_streams:
        raise UserError("the update draws random numbers on the host, and a replay would freeze them")

    def replay() -> Any:
        graph.replay()
        return logs

    return replay
