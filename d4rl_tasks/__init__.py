"""What `import gym, d4rl` would give (catalog, datasets, simulators), and the plumbing around a training run.

No part of the algorithm lives here. `runs`, `evaluation` and `speed` need PyTorch and are imported by name.
"""

from d4rl_tasks.errors import UserError, plain_errors
from d4rl_tasks.simulators import make_env
from d4rl_tasks.tasks import Task, load_task

__all__ = ["Task", "UserError", "load_task", "make_env", "plain_errors"]
