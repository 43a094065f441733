"""What `import gym, d4rl` would give (catalog, datasets, simulators), and the plumbing around a training run.

No part of the algorithm lives here. The modules that need PyTorch, such as `runs` and `speed`, are imported by name.
"""

from d4rl_tasks.errors import UserError, plain_errors
from d4rl_tasks.simulators import make_env
from d4rl_tasks.tasks import Spaces, Task, is_adroit, load_task

__all__ = ["Spaces", "Task", "UserError", "is_adroit", "load_task", "make_env", "plain_errors"]
