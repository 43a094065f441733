"""Updates replayed from the stand-in for CUDA graphs equal plain ones to the last bit, or graphs go off with a reason."""

import random
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from helpers import CPU, assert_same_training, progress
from hypothesis import given, settings
from hypothesis import strategies as st
from recorded_graphs import Gpu
from torch.optim.lr_scheduler import ExponentialLR, StepLR
from torch.utils import _python_dispatch

import sajrip_continuous
import sajrip_gaussian_ablation
from benchmark.baselines.synthetic import random_task
from d4rl_tasks import UserError
from sajrip_utils import agent_state, branches, export, flags, graphs
from sajrip_utils.watch import Watch

TASK = random_task(11, 3, rows=200)
SMALL = {"hidden_sizes": (8, 6), "batch_size": 8, "compile": False}
UPDATES, SCALE = 26, 1.0


@pytest.fixture
def gpu(monkeypatch):
    return Gpu(monkeypatch)


@pytest.mark.parametrize(
    ("script", "recipe"),
    [(sajrip_continuous, {"recipe": "paper", "num_smooth_states": 8}), (sajrip_gaussian_ablation, {"recipe": "tuned"})],
)
def test_a_replayed_run_equals_a_plain_one_across_the_warm_start_and_a_resume(script, recipe, gpu, train, monkeypatch, capsys):
    monkeypatch.setattr(export, "export_policy", lambda *_: None)
    settings = SMALL | recipe | {"script": script, "total_timesteps": 30, "warm_start_steps": 17, "eval_frequency": 15}
    plain = train("plain", **settings)
    assert gpu.captures == 0
    train("replayed", **settings | {"total_timesteps": 9}, cuda_graphs=True)
    replayed = train("replayed", **settings, cuda_graphs=True)
    assert_same_training(replayed, plain)
    assert progress(replayed) == progress(plain)
    assert gpu.replays - graphs.CHECKED_UPDATES * gpu.captures >= 18 and "without CUDA graphs" not in capsys.readouterr().err


def compare(gpu, capsys, inside=None, outside=None, prepare=None, **changes):
    """Train with and without graphs. Returns whether the last update was a replay, and the lines printed."""

    class Agent(sajrip_continuous.Agent):
        weight = 1.0

        def update(self, train_actor, warm_start):
            logs = super().update(train_actor, warm_start)
            return logs | {"extra": logs["losses/qf_loss"] * self.weight * SCALE * ((inside and inside(self)) or 1)}

    results = []
    for cuda_graphs in (False, True):
        torch.manual_seed(0)
        agent = Agent(sajrip_continuous.Args(**SMALL | changes, num_smooth_states=2, cuda_graphs=cuda_graphs), TASK, CPU)
        if prepare:
            prepare(agent)
        update, logs = sajrip_continuous.speed_up(agent), []
        for step in range(1, UPDATES + 1):
            replays = gpu.replays
            logs.append({tag: value.item() for tag, value in update(True, False).items()})
            if outside:
                outside(agent, step)
        state = agent_state.take(agent)
        results.append((logs, state["networks"], state["optimizers"], torch.get_rng_state()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not gpu.generator_is_stuck
    return gpu.replays > replays, capsys.readouterr().err.splitlines()


def test_the_tuned_recipes_weight_on_q_takes_effect_without_a_new_capture(gpu, capsys):
    def weigh(agent, step):
        agent.agreement.fill_(step % 2)
        agent.weigh_critics(warm_start=False)
        assert (agent.q_step > 0) == step % 2

    assert compare(gpu, capsys, outside=weigh, recipe="tuned") == (True, [])
    assert gpu.captures == 1


ONE_CHANGE = {
    "a flag": lambda agent: setattr(agent.args, "gamma", 0.5),
    "a number": lambda agent: setattr(agent, "alpha", 0.1),
    "a number of the class": lambda agent: setattr(type(agent), "weight", 2.0),
    "a number of the script": lambda _: setattr(sys.modules[__name__], "SCALE", 2.0),
    "a learning rate": lambda agent: agent.q_optimizer.param_groups[0].update(lr=0.1),
    "an array on the host": lambda agent: agent.array.fill(3),
    "another tensor": lambda agent: setattr(agent, "states", agent.states + 1),
    "another storage": lambda agent: setattr(agent.qf1.fc3.bias, "data", torch.ones(1)),
    "a frozen layer": lambda agent: agent.actor.net.fc1.requires_grad_(False),
    "a layer": lambda agent: setattr(agent.qf1, "norm1", torch.nn.LayerNorm(8, elementwise_affine=False)),
    "a reset optimizer": lambda agent: agent.q_optimizer.state.clear(),
}


@pytest.mark.parametrize("name", ONE_CHANGE)
def test_a_rare_change_takes_effect_under_graphs(name, gpu, capsys, monkeypatch):
    def prepare(agent):
        monkeypatch.setitem(globals(), "SCALE", 1.0)
        agent.array, type(agent).weight = np.ones(1), 1.0

    def outside(agent, step):
        if step == UPDATES - 5:
            ONE_CHANGE[name](agent)

    assert compare(gpu, capsys, lambda agent: float(agent.array[0]), outside, prepare) == (True, [])
    assert gpu.captures == 2


def schedule(kind, *settings):
    return lambda agent: setattr(agent, "schedule", kind(agent.q_optimizer, *settings))


def count(agent):
    agent.args.seed += 1  # the check could not put this back
    return agent.args.seed


REASONS = {
    "param_groups.0.lr keeps": {"prepare": schedule(ExponentialLR, 0.9), "outside": lambda agent, _: agent.schedule.step()},
    "schedule.last_epoch keeps": {"prepare": schedule(StepLR, 20), "inside": lambda agent: agent.schedule.step()},
    "Agent.args.seed keeps": {"inside": count},
    "Agent.last keeps": {"inside": lambda agent: setattr(agent, "last", torch.rand(2))},
    "not permitted when stream is capturing": {"inside": lambda agent: agent.qf1.fc3.bias.item()},
    "random numbers on the host": {"inside": lambda _: 1 + (random.random() > 2)},
}


@pytest.mark.parametrize("reason", REASONS)
def test_what_a_replay_would_freeze_turns_graphs_off_in_one_line(reason, gpu, capsys):
    replayed, (line,) = compare(gpu, capsys, **REASONS[reason])
    assert not replayed and line.startswith("going on without CUDA graphs") and reason in line


def test_the_check_finds_what_the_watch_cannot_see(gpu, capsys):
    replayed, lines = compare(gpu, capsys, inside=lambda _: 2 if _python_dispatch._get_current_dispatch_mode() else 1)
    assert not replayed and lines == ["going on without CUDA graphs: replayed updates differ from plain ones"]


def test_a_kernel_that_the_branches_cannot_see_costs_only_the_branches(gpu, capsys):
    def unseen(agent):
        is_branching = isinstance(_python_dispatch._get_current_dispatch_mode(), branches.Branches)
        with _python_dispatch._pop_mode_temporarily() if is_branching else nullcontext():
            agent.qf2.seen.copy_(agent.qf1.fc3.bias.detach())

    def prepare(agent):
        agent.qf2.seen = torch.nn.Buffer(torch.zeros(1))

    line = "going on without branches in the CUDA graphs: replayed updates differ from plain ones"
    assert compare(gpu, capsys, inside=unseen, prepare=prepare) == (True, [line])


@settings(max_examples=100)
@given(
    st.lists(st.tuples(st.sampled_from(["new", "in place", "as one"]), *[st.integers(0, 3)] * 3), max_size=12), st.integers(1, 4)
)
def test_any_program_gives_the_same_values_in_branches(program, streams):
    def run(x):
        for kind, i, j, k in program:
            if kind == "new":
                x[i] = x[j] - 2 * x[k]
            elif kind == "in place":
                x[i][1:].add_(x[j].sum())
            else:
                x[i] = branches.as_one(lambda first, k=k: first * 3 + x[k])(x[j])
        return x

    start = torch.arange(8).reshape(4, 2)
    with pytest.MonkeyPatch.context() as patch:
        gpu = Gpu(patch)
        graph, values = torch.cuda.CUDAGraph(), [row.clone() for row in start - 9]
        inputs = list(values)
        with gpu.capture(graph), branches.Branches([torch.cuda.Stream() for _ in range(streams)]):
            run(values)
    torch._foreach_copy_(inputs, list(start))
    graph.replay()
    torch.testing.assert_close(values, run([row.clone() for row in start]))


def test_work_that_shares_no_data_does_not_wait(gpu):
    graph, (x, y) = torch.cuda.CUDAGraph(), (torch.ones(2), torch.ones(3))
    with gpu.capture(graph), branches.Branches([torch.cuda.Stream(), torch.cuda.Stream()]):
        x.exp().sum(), y.cos().neg()
    assert [call[0].__name__.split(".")[0] for call in graph.order] == ["cos", "neg", "exp", "sum"]


def test_the_contents_of_a_tensor_are_watched_only_on_the_host():
    agent = sajrip_continuous.Agent(sajrip_continuous.Args(**SMALL), TASK, torch.device("meta"))
    agent.temperature = torch.tensor(1.0)
    watch = Watch(agent)
    agent.agreement.add_(1)
    agent.alpha *= 1.0  # another object, and the same number
    assert watch.changed() is None
    agent.temperature.mul_(0.5)
    assert (watch.changed(), watch.changed()) == ("Agent.temperature", None)


def test_graphs_are_the_default_for_long_runs_on_a_gpu():
    def wanted(device, updates, *words):
        return graphs.wanted(flags.parse(sajrip_continuous.Args, argv=words).cuda_graphs, torch.device(device), updates)

    assert wanted("cuda", 10**6) and wanted("cuda", 10, "--cuda-graphs")
    assert not (wanted("cuda", 10) or wanted("cpu", 10**6) or wanted("cuda", 10**6, "--no-cuda-graphs"))
    with pytest.raises(UserError, match="needs a CUDA device"):
        wanted("cpu", 10, "--cuda-graphs")
