"""The cores and memory that this process may use, within a container's or a Slurm job's limits."""

import loky
import psutil

SMALL = 200e6  # bytes that need no asking: less than importing PyTorch takes


def cores() -> int:
    return loky.cpu_count()


def free_memory() -> int:
    from distributed.system import memory_limit  # half a second to import, which small jobs are spared

    return min(psutil.virtual_memory().available, memory_limit() - psutil.Process().memory_info().rss)


def has_room(needed: float) -> bool:
    return needed < SMALL or needed <= free_memory()
