"""What this package needs of a script. A changed script may add to these as it likes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from sajrip_utils.units import Units

type Row = dict[str, Any]  # of the logs: `step`, `time`, and a number under each tag
type Checkpoint = dict[str, Any]
type Update = Callable[[bool, bool], dict[str, Tensor]]
type MakePolicy = Callable[[Units, Any], nn.Module]  # a script's Policy class, which takes that script's Args


class Args(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]

    env_id: str
    dataset_path: Path | None
    original_d4rl: bool
    run_dir: Path | None
    exp_name: str
    seed: int
    cuda: bool
    track: bool
    wandb_project_name: str
    wandb_entity: str | None
    total_timesteps: int
    warm_start_steps: int
    batch_size: int
    num_smooth_states: int
    num_action_samples: int
    mirrored_noise: bool
    hidden_sizes: tuple[int, int]
    normalize: bool
    energy_weight: float
    adaptive_q: bool
    eval_frequency: int
    eval_episodes: int
    max_episode_steps: int | None
    eval_workers: int | None
    capture_video: bool
    compile: bool | None
    bfloat16_offsets: bool

    @property
    def recipe(self) -> str | None: ...

    @property
    def cuda_graphs(self) -> bool | None: ...


class Agent(Protocol):
    """Each attribute is saved in the checkpoint, but for those that `fixed` names."""

    fixed: ClassVar[tuple[str, ...]]
    device: torch.device
    states: Tensor

    @property
    def args(self) -> Args: ...

    @property
    def policy(self) -> nn.Module: ...

    def update(self, train_actor: bool, warm_start: bool) -> dict[str, Tensor]: ...

    def noisy_copies(self, s_next: Tensor) -> tuple[Tensor, Tensor]: ...

    def smoothed_value(self, s: Tensor, z: Tensor) -> Tensor: ...
