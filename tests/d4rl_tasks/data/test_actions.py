"""Actions against the task's bounds."""

import numpy as np
import pytest
from example_logs import pendulum

from d4rl_tasks import UserError
from d4rl_tasks.data.actions import clip_actions


def test_whole_set_points_are_continuous_actions(load):
    task = load(pendulum() | {"actions": np.round(pendulum()["actions"] + 20)}, env_id="none")
    assert (task.spaces.action_low, task.spaces.action_high) == ([18], [22])


def test_actions_that_were_saved_scaled(load, capsys):
    scaled = pendulum()["actions"] / 2
    load(pendulum() | {"actions": scaled})
    assert "fill only [-1, 1]" in capsys.readouterr().err
    with pytest.raises(UserError, match="saved scaled"):
        clip_actions(scaled, np.float32([0]), np.float32([100]))
