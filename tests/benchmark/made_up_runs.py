"""Finished run folders with chosen scores."""

import json

import numpy as np
import pandas as pd

from benchmark.grid import variants as grid
from benchmark.reporting import scores
from sajrip_utils import settings

HASHES = {script: settings.script_hash(script) for script in grid.SCRIPTS.values()}


def store(
    root, variant, task, seed, last_five, official=True, data="d4rl", script="present", format_version=2, more=(), **changes
):
    """Its two early evaluations, at 999, must not count. `last_five` is None without a simulator."""
    module = grid.VARIANTS[variant].script
    args = scores.paper_args(variant, task, seed) | {"exp_name": variant} | changes
    folder = root / args["exp_name"] / task / str(seed)
    folder.mkdir(parents=True)
    values = np.array([None] * 7 if last_five is None else [999, 999, *np.broadcast_to(last_five, 5)], float)
    curve = {"step": args["total_timesteps"] + np.arange(-6, 1), "episodic_return": 10 * values, "normalized_score": values}
    pd.DataFrame(curve | {"qf_loss": 0.25}).to_csv(folder / "progress.csv", index=False)
    score = None if last_five is None else values[2:].mean()
    result = {"format_version": format_version, "actor": module.Actor.kind, "device": "cpu", "args": args}
    result |= {"episodic_return": score and 10 * score, "normalized_score": score}
    result["data"] = {"official": official, "origin": "official" if official else "custom", "path": f"{data}.hdf5", "rows": 9}
    result["data"] |= {"transitions_sha256": data, "episodic_return": 0, "normalized_score": 0}
    if format_version == 1:
        result["args"] = {name: args[name] for name in args if name not in settings.NEWER_THAN_FORMAT_1}
    else:
        result["script_sha256"] = HASHES[module] if script == "present" else script
        result["q_term_ran"] = args["total_timesteps"] > args["warm_start_steps"]
    (folder / "result.json").write_text(json.dumps(result | dict(more)))
    return folder
