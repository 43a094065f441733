"""What `import gym, d4rl` would give: the catalog, the datasets and the simulators. It imports no PyTorch."""

from d4rl_tasks.envs.simulators import make_env
from d4rl_tasks.errors import UserError, plain_errors
from d4rl_tasks.tasks import Spaces, Task, is_adroit, is_d4rl, load_task

__all__ = ["Spaces", "Task", "UserError", "is_adroit", "is_d4rl", "load_task", "make_env", "plain_errors"]
