"""The device to train on, its memory, and the settings of PyTorch that a run changes and then puts back."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F

from d4rl_tasks import Task, UserError, machine
from sajrip_utils.protocols import Args

CPU_PRODUCTS: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


def choose(cuda: bool) -> torch.device:
    """The GPU, if it is wanted and there is one. One that this build of PyTorch cannot use is an error, not a CPU run."""
    if not cuda or not torch.cuda.device_count():
        return torch.device("cpu")
    try:
        torch.ones(1, device="cuda").add(1).item()
    except RuntimeError as error:
        raise UserError(
            f"PyTorch {torch.__version__} cannot use this machine's GPU ({str(error).splitlines()[0]}). "
            "Install a build that suits the GPU and its driver, or pass --no-cuda."
        ) from None
    return torch.device("cuda")


@functools.cache
def _cpu_precision() -> str:
    """The setting under which float32 products are fastest and still exact.

    "bf16" hands them to oneDNN, which is twice as fast as MKL on AMD. It also permits rounding to bfloat16, which
    oneDNN does only with AMX. The probe rules it out if a version of the library rounds here too.
    """
    capabilities = torch.cpu.get_capabilities()
    if not capabilities.get("avx512_bf16") or capabilities.get("amx_tile"):
        return "ieee"
    CPU_PRODUCTS.fp32_precision = "bf16"
    probe = torch.full((512, 400), 1 + 2**-20)
    return "bf16" if torch.equal(F.linear(probe, torch.eye(300, 400)), probe[:, :300]) else "ieee"


@contextmanager
def torch_settings(threads: int | None = None) -> Iterator[None]:
    """Exact float32 at its fastest. TF32, which NVIDIA's containers switch on, would erase the smoothing noise."""
    gpu_products = torch.backends.cuda.matmul
    before = CPU_PRODUCTS.fp32_precision, gpu_products.fp32_precision, torch.get_num_threads()
    try:
        CPU_PRODUCTS.fp32_precision, gpu_products.fp32_precision = _cpu_precision(), "ieee"
        torch.set_num_threads(threads or min(torch.get_num_threads(), machine.cores()))
        # Once it has freed a block this large, glibc keeps smaller ones for reuse rather than faulting in new pages.
        torch.empty(30 * 2**20, dtype=torch.uint8)
        yield
    finally:
        CPU_PRODUCTS.fp32_precision, gpu_products.fp32_precision = before[:2]
        torch.set_num_threads(before[2])


@contextmanager
def use(cuda: bool) -> Iterator[torch.device]:
    """The device for one run."""
    try:
        with torch_settings():
            yield choose(cuda)
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise _too_large(str(error).splitlines()[0]) from None
        raise


def check_memory(args: Args, task: Task) -> None:
    """A low estimate, in float32 numbers. Past the free memory, the system would kill the run without a word."""
    (first, second), state_dim = args.hidden_sizes, task.spaces.state_dim
    copies = (1 + args.num_smooth_states) * args.num_action_samples
    numbers = args.batch_size * (3 * copies * state_dim + 4 * (first + second)) + (copies * first) + 19 * first * second
    if not machine.has_room(4 * numbers):
        raise _too_large(f"at least {4 * numbers / 1e9:,.1f} GB; {machine.free_memory() / 1e9:,.1f} GB is free")


def _too_large(how_much: str) -> UserError:
    names = "--batch-size, --num-smooth-states, --num-action-samples or --hidden-sizes"
    return UserError(f"this run needs more memory than there is ({how_much}). Lower {names}.")
