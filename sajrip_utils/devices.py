"""The device to train on, its memory, and the settings of PyTorch that a run changes and then puts back."""

import functools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F

from d4rl_tasks import Task, UserError, machine
from sajrip_utils.protocols import Args

CPU_PRODUCTS: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
FORCES_TF32 = "NVIDIA_TF32_OVERRIDE"  # cuBLAS reads it itself, and heeds it before PyTorch


def reason(error: BaseException) -> str:
    """In one line."""
    error = getattr(error, "inner_exception", error)  # torch.compile wraps its compilers' errors
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]


def _products_are_exact(device: str) -> bool:
    probe = torch.full((512, 400), 1 + 2**-20, device=device)
    return torch.equal(F.linear(probe, torch.eye(300, 400, device=device)), probe[:, :300])


def choose(cuda: bool) -> torch.device:
    """The GPU, if it is wanted and there is one. One that this build of PyTorch cannot use is an error, not a CPU run."""
    if not cuda or not torch.cuda.device_count():  # unlike is_available, it counts a GPU whose driver is too old
        return torch.device("cpu")
    try:
        with torch_settings():
            exact = _products_are_exact("cuda")
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        raise UserError(
            f"PyTorch {torch.__version__} cannot use this machine's GPU ({reason(error)}). "
            "Install a build that suits the GPU and its driver, or pass --no-cuda."
        ) from None
    if not exact:
        raise UserError(f"the GPU rounds float32 to TF32, which erases the smoothing. Unset {FORCES_TF32}, or pass --no-cuda.")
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
    return "bf16" if _products_are_exact("cpu") else "ieee"


@contextmanager
def torch_settings(threads: int | None = None) -> Iterator[None]:
    """Exact float32 at its fastest. TF32, which NVIDIA's containers switch on, would erase the smoothing noise."""
    with ExitStack() as undo:
        # PyTorch has a switch for each device and an older one for all. Reading the older fails where they disagree.
        for products in (CPU_PRODUCTS, torch.backends.cuda.matmul):
            undo.callback(setattr, products, "fp32_precision", products.fp32_precision)
            products.fp32_precision = "ieee"
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        if os.environ.get(FORCES_TF32, "0") != "0":
            undo.callback(os.environ.update, {FORCES_TF32: os.environ.pop(FORCES_TF32)})
        CPU_PRODUCTS.fp32_precision = _cpu_precision()
        undo.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(threads or min(torch.get_num_threads(), machine.cores()))
        # Once it has freed a block this large, glibc keeps smaller ones for reuse rather than faulting in new pages.
        torch.empty(30 * 2**20, dtype=torch.uint8)
        yield


@contextmanager
def use(cuda: bool, threads: int | None = None) -> Iterator[torch.device]:
    """The device for one run."""
    try:
        with torch_settings(threads):
            if (device := choose(cuda)).type != "cpu":
                CPU_PRODUCTS.fp32_precision = "ieee"  # Inductor may read the older switch when it tunes for a GPU
            yield device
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
