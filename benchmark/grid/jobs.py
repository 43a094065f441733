"""The runs that run_all.sh was asked for: each one's command and folder, and whether it has finished."""

import functools
import json
import shlex
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmark.grid import variants as grid
from d4rl_tasks import UserError
from d4rl_tasks.files import folder_name, sha256
from sajrip_utils import flags, settings

OWN_FLAGS = {"--env-id": "TASKS", "--seed": "SEEDS", "--run-dir": "RUNS_DIR", "--exp-name": "VARIANTS"}
_sha256 = functools.cache(sha256)


@dataclass
class Job:
    args: Any
    command: str

    @property
    def log(self) -> Path:
        return self.args.run_dir / "log.txt"

    def is_finished(self) -> bool:
        """Whether the folder holds the result of these very flags and this data."""
        try:
            result = json.loads((self.args.run_dir / "result.json").read_text(encoding="utf-8"))
            path = self.args.dataset_path
            same_data = result["data"]["sha256"] == _sha256(path.expanduser()) if path else result["data"]["origin"] != "custom"
            same_length = result["args"]["total_timesteps"] == self.args.total_timesteps
            same_actor = result["actor"] == grid.VARIANTS[self.args.exp_name].script.Actor.kind
        except (OSError, ValueError, KeyError):
            return False
        return same_data and same_length and same_actor and not settings.differences(result["args"], vars(self.args))


def _chosen(environ: Mapping[str, str], name: str, default: Collection, closed: bool = False) -> list[str]:
    values = list(dict.fromkeys(environ.get(name, "").replace(",", " ").split())) or list(map(str, default))
    if closed and (unknown := [value for value in values if value not in default]):
        raise UserError(f"{name} holds {unknown[0]!r}; the choices are {' '.join(default)}")
    return values


def select(environ: Mapping[str, str], extra_flags: list[str], runs_dir: Path) -> list[Job]:
    """Seed by seed, so that a grid stopped early has every cell once before it has any twice."""
    for given in (flag.split("=")[0].replace("_", "-") for flag in extra_flags):
        if given in OWN_FLAGS:
            raise UserError(f"the grid sets {given} itself; choose with the variable {OWN_FLAGS[given]}")
    in_tables = {name for table in _chosen(environ, "TABLES", grid.TABLES, closed=True) for name in grid.TABLES[table][1]}
    variants = [name for name in _chosen(environ, "VARIANTS", grid.VARIANTS, closed=True) if name in in_tables]
    if not variants:
        raise UserError("none of VARIANTS is in any of TABLES")
    tasks, jobs = _chosen(environ, "TASKS", grid.TASKS), []
    for seed in _chosen(environ, "SEEDS", grid.SEEDS):
        for task in tasks:
            for name in variants:
                script, changes = grid.VARIANTS[name]
                folder = runs_dir / name / folder_name(task) / f"seed{seed}"
                own = {"env_id": task, "seed": seed, **changes, "exp_name": name, "run_dir": folder}
                argv = [*extra_flags, *(word for key, value in own.items() for word in (flags.flag(key), str(value)))]
                jobs.append(Job(flags.parse(script.Args, argv=argv), shlex.join([sys.executable, script.__file__, *argv])))
    if jobs[0].args.eval_only:
        raise UserError("--eval-only is for one run at a time: pass it to the script")
    if jobs[0].args.dataset_path and len(tasks) > 1:
        raise UserError("--dataset-path names the data of one task; choose that task with TASKS")
    return jobs
