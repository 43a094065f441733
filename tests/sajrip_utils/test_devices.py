"""Choosing a device, and holding float32 exact whatever the process was told before."""

import os

import pytest
import torch

from d4rl_tasks import UserError, machine
from sajrip_utils import devices, evaluator

CUDA = torch.device("cuda")
GPU_PRODUCTS = torch.backends.cuda.matmul
WAYS_TO_TF32 = {
    "none": lambda _: None,
    "high": lambda _: torch.set_float32_matmul_precision("high"),  # as TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1 does at import
    "medium": lambda _: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda _: setattr(GPU_PRODUCTS, "allow_tf32", True),
    "fp32_precision": lambda _: setattr(GPU_PRODUCTS, "fp32_precision", "tf32"),
    "of all backends": lambda patch: patch.setattr(torch.backends, "fp32_precision", "tf32"),
    "of cuBLAS": lambda patch: patch.setenv("NVIDIA_TF32_OVERRIDE", "1"),
}


def switches():
    try:
        older = torch.get_float32_matmul_precision(), GPU_PRODUCTS.allow_tf32
    except RuntimeError:
        older = "they disagree"
    return older, GPU_PRODUCTS.fp32_precision, devices.CPU_PRODUCTS.fp32_precision, os.environ.get("NVIDIA_TF32_OVERRIDE")


@pytest.fixture
def gpu(monkeypatch):
    """One GPU, whose products are whatever the test says."""
    with devices.torch_settings():  # the CPU's probe runs, and is remembered
        pass
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    return lambda probe: monkeypatch.setattr(devices, "_products_are_exact", probe)


@pytest.mark.parametrize("way", WAYS_TO_TF32)
def test_tf32_is_off_during_a_run_and_as_it_was_afterwards(way, gpu, monkeypatch):
    gpu(lambda _: True)
    with devices.torch_settings(), monkeypatch.context() as patch:
        GPU_PRODUCTS.fp32_precision = devices.CPU_PRODUCTS.fp32_precision = "none"  # as in a new process
        WAYS_TO_TF32[way](patch)
        before = switches()
        with devices.use(cuda=True) as device:
            with devices.torch_settings(threads=1):  # an evaluation
                assert not GPU_PRODUCTS.allow_tf32
            assert (device, *switches()) == (CUDA, ("highest", False), "ieee", "ieee", None)
        assert switches() == before


def test_a_gpu_that_rounds_all_the_same_is_refused(gpu):
    gpu(lambda _: False)
    with pytest.raises(UserError, match="Unset NVIDIA_TF32_OVERRIDE"):
        devices.choose(cuda=True)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("The NVIDIA driver on your system is too old (found version 12020).\nPlease update"),
        torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device\nSearch for"),
        torch.cuda.DeferredCudaCallError("CUDA call failed lazily at initialization\n\nCUDA call was"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_one_error_before_any_file(error, gpu, train, tmp_path):
    def fail(_):
        raise error

    gpu(fail)
    with pytest.raises(UserError, match="--no-cuda") as raised:
        train(cuda=True)
    assert str(error).splitlines()[0] in str(raised.value) and "\n" not in str(raised.value)
    assert not (tmp_path / "run").exists() and devices.choose(cuda=False).type == "cpu"


@pytest.mark.parametrize(("cores", "gigabytes", "workers"), [(1, 64, 0), (12, 64, 11), (12, 3, 3), (12, 0.5, 0), (200, 999, 16)])
def test_a_gpu_run_evaluates_on_the_cores_and_memory_at_hand(cores, gigabytes, workers, monkeypatch):
    monkeypatch.setattr(machine, "cores", lambda: cores)
    monkeypatch.setattr(machine, "free_memory", lambda: int(gigabytes * 1e9))
    assert evaluator.spare_workers(CUDA) == workers
