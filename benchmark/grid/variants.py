"""The paper's experiments: 11 variants, 16 tasks and 3 seeds, 528 runs."""

from typing import Any, NamedTuple

import sajrip_continuous
import sajrip_gaussian_ablation
from d4rl_tasks.data.catalog import CATALOG


class Variant(NamedTuple):
    script: Any
    changes: dict[str, Any]  # to the script's defaults, which are Table 2's


SCRIPTS: dict[str, Any] = {script.Actor.kind: script for script in (sajrip_continuous, sajrip_gaussian_ablation)}
BASIC = {"num_smooth_states": 0, "sigma_joint": 0.0}  # section 4.1: no state smoothing of either kind
VARIANTS = {
    "joint": Variant(sajrip_continuous, {}),
    "joint-basic": Variant(sajrip_continuous, BASIC),
    "cond-basic": Variant(sajrip_continuous, BASIC | {"matching": "conditional"}),
    "gaussian-basic": Variant(sajrip_gaussian_ablation, BASIC),
    "no-joint-smoothing": Variant(sajrip_continuous, {"sigma_joint": 0.0}),
    "no-bellman-smoothing": Variant(sajrip_continuous, {"sigma_bellman": 0.0}),
    "sigma-1e-2": Variant(sajrip_continuous, {"sigma_bellman": 1e-2, "sigma_joint": 1e-2}),
    "sigma-3e-3": Variant(sajrip_continuous, {"sigma_bellman": 3e-3, "sigma_joint": 3e-3}),
    "sigma-1e-3": Variant(sajrip_continuous, {"sigma_bellman": 1e-3, "sigma_joint": 1e-3}),
    "sigma-1e-4": Variant(sajrip_continuous, {"sigma_bellman": 1e-4, "sigma_joint": 1e-4}),
    "sigma-0": Variant(sajrip_continuous, {"sigma_bellman": 0.0, "sigma_joint": 0.0}),
}

TABLES = {  # the paper's number: (subject, columns)
    "1": ("conditional and joint matching, and the full algorithm", ["cond-basic", "joint-basic", "joint"]),
    "3": ("the raw returns behind Table 1", ["cond-basic", "joint-basic", "joint"]),
    "4": ("implicit and Gaussian policies", ["joint-basic", "gaussian-basic"]),
    "5": ("state smoothing in joint matching", ["joint", "no-joint-smoothing"]),
    "6": ("state smoothing in the Bellman target", ["joint", "no-bellman-smoothing"]),
    "7": ("the amount of smoothing, sigma", ["sigma-1e-2", "sigma-3e-3", "sigma-1e-3", "joint", "sigma-1e-4", "sigma-0"]),
}

TASKS = [entry.id for entry in CATALOG.values() if entry.in_paper]  # marked in d4rl_tasks/data/catalog.csv
SEEDS = [0, 1, 2]
