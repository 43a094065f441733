"""Which recipe applies, and that a flag that is given wins."""

import dataclasses
import pickle

import pytest

import sajrip_gaussian_ablation
from sajrip_continuous import TUNED, Args
from sajrip_utils import flags, recipes, settings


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
    ready, _ = recipes.prepare(args)
    assert (ready.recipe, ready.eval_frequency, ready.log_alpha) == ("tuned", 7, TUNED["log_alpha"])
    assert ready.total_timesteps == recipes.schedule(39_800)["total_timesteps"]
    assert capsys.readouterr().err.startswith("recipe: tuned")


def test_the_schedule_follows_the_size_of_the_log():
    lengths = [recipes.schedule(10**power)["total_timesteps"] for power in range(9)]
    assert lengths == sorted(lengths) and lengths[0] >= 1000 and lengths[3] < lengths[5] <= lengths[-1] <= 20_000
    for schedule in map(recipes.schedule, (1, 9_000, 50_000, 10**7)):
        assert schedule["total_timesteps"] % schedule["eval_frequency"] == 0 < schedule["warm_start_steps"]


def test_flags_newer_than_format_1_are_at_the_papers_values():
    paper = settings.as_plain_values(Args())
    assert {name for name, value in settings.NEWER_THAN_FORMAT_1.items() if paper[name] != value} == {"max_episode_steps"}
