"""Which recipe applies, and that a flag that is given wins."""

import dataclasses
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import TINY

import sajrip_continuous
import sajrip_gaussian_ablation
from sajrip_continuous import Args
from sajrip_utils import flags, recipes, settings
from sajrip_utils.recipes import TUNED


@pytest.mark.parametrize("cls", [Args, sajrip_gaussian_ablation.Args])
def test_the_paper_is_the_default_on_d4rls_tasks_alone(cls):
    for env_id in ("hopper-medium-v0", "walker2d-medium-v2", "D4RL/door/human-v2", "maze2d-umaze-generated"):
        assert (cls(env_id, "other.npz").recipe, cls(env_id).batch_size, cls(env_id).normalize) == ("paper", 512, False)
    for env_id in ("none", "Hopper-v5", "pendulum-random-generated", "mujoco/hopper/medium-v0"):
        assert (cls(env_id).recipe, cls(env_id).batch_size, cls(env_id).normalize) == ("tuned", 256, True)


def test_a_flag_that_is_given_wins_even_at_the_papers_value():
    words = ["--env-id", "none", "--batch_size=512", "--no-normalize", "--hidden-sizes", "400", "300"]
    for args in (flags.parse(Args, argv=words), Args("none", batch_size=512, normalize=False, hidden_sizes=(400, 300))):
        assert (args.batch_size, args.normalize, args.hidden_sizes, args.policy_lr) == (
            512,
            False,
            (400, 300),
            TUNED["policy_lr"],
        )
        assert vars(args).keys() == {field.name for field in dataclasses.fields(Args)}
        assert pickle.loads(pickle.dumps(args)) == args == dataclasses.replace(args)


def test_a_setting_assigned_later_counts_as_given(capsys):
    args = Args()
    args.env_id, args.eval_frequency = "pendulum-random-generated", 7
    ready, task = recipes.prepare(args)
    assert (ready.recipe, ready.eval_frequency, ready.log_alpha) == ("tuned", 7, TUNED["log_alpha"])
    assert ready.total_timesteps == recipes.schedule(task)["total_timesteps"]
    assert capsys.readouterr().err.startswith("recipe: tuned")


def schedule(rows, states=4, actions=2):
    columns = SimpleNamespace(actions=np.broadcast_to(0.0, (rows, actions)))
    return recipes.schedule(SimpleNamespace(transitions=columns, spaces=SimpleNamespace(state_dim=states)))


def test_the_schedule_follows_the_size_of_the_log():
    lengths = [schedule(10**power, 11, 3)["total_timesteps"] for power in range(9)]
    assert lengths == sorted(lengths) and lengths[0] >= 1000 and lengths[3] < lengths[5] <= lengths[-1] <= 20_000
    for each in map(schedule, (1, 9_000, 50_000, 10**7)):
        assert each["total_timesteps"] % each["eval_frequency"] == 0 < each["warm_start_steps"] < each["total_timesteps"] / 2
        assert each.keys() == {name for name, value in TUNED.items() if value is None}


def test_the_critics_are_quick_only_where_the_log_is_dense():
    """Quick critics agree on a wide expert log too, and following them ruins it."""
    maze, door, hopper = schedule(10**6), schedule(10**6, 39, 28), schedule(10**4, 11, 3)
    assert maze["q_lr"] > door["q_lr"] == hopper["q_lr"] and maze["tau"] > door["tau"] == hopper["tau"]
    assert maze["policy_lr"] == hopper["policy_lr"] > door["policy_lr"]


def test_a_small_sparse_log_gets_a_slow_target_and_the_time_for_it():
    """Under a fast target, or after a short warm start, the critics lead the greenhouse's policy far below its log."""
    greenhouse = schedule(43_050, 9, 3)
    assert greenhouse["tau"] <= 0.005 and greenhouse["tau"] * greenhouse["warm_start_steps"] >= 24


@pytest.mark.parametrize("script", [sajrip_continuous, sajrip_gaussian_ablation])
def test_a_long_run_keeps_the_agreement_that_it_had_12_000_updates_after_the_warm_start(script, tmp_path, monkeypatch):
    """On halfcheetah the agreement sinks later, while following the critics is still worth five points."""
    steps = []
    monkeypatch.setattr(script, "speed_up", lambda _: lambda *_: steps.append(None) or {})
    monkeypatch.setattr(script.Agent, "critic_agreement", lambda _: torch.tensor(0.7 if len(steps) <= 12_500 else 0.3))
    long = {"recipe": "tuned", "warm_start_steps": 500, "total_timesteps": 14_000, "eval_frequency": 14_000}
    result = script.train(script.Args(**TINY | long, run_dir=tmp_path))
    assert result["verdict"]["critic_agreement"] == pytest.approx(0.7)


def test_the_critics_are_weighed_to_the_end_of_every_default_run():
    for each in (schedule(10**power, *shape) for power in range(9) for shape in ((4, 2), (39, 28))):
        assert each["total_timesteps"] in recipes.steps_to_weigh_critics(SimpleNamespace(**each))


def test_flags_newer_than_format_1_are_at_the_papers_values():
    paper = settings.as_plain_values(Args())
    assert {name for name, value in settings.NEWER_THAN_FORMAT_1.items() if paper[name] != value} == {"max_episode_steps"}
