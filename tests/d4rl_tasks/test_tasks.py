"""From an id to a task."""

from d4rl_tasks import is_d4rl


def test_which_ids_are_d4rls():
    assert all(map(is_d4rl, ["hopper-medium-v0", "D4RL/door/human-v2", "maze2d-umaze-generated"]))
    assert not any(map(is_d4rl, ["pendulum-random-generated", "none", "Hopper-v5", "mujoco/hopper/medium-v0"]))
