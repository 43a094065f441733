"""A run to be made: its command and folder, and whether it has finished. And the runs that run_all.sh was asked for."""

import functools
import json
import re
import shlex
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmark.grid import variants as grid
from d4rl_tasks import UserError
from d4rl_tasks.data import sources
from d4rl_tasks.files import folder_name, sha256
from sajrip_utils import flags, settings

OWN_FLAGS = {"--env-id": "TASKS", "--seed": "SEEDS", "--run-dir": "RUNS_DIR", "--exp-name": "VARIANTS"}


@functools.cache
def _sha256(path: Path) -> str:
    return sha256(sources.from_path(path).path)  # of a Minari folder, its data file


def flags_for(values: dict[str, Any]) -> list[str]:
    words: list[str] = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(flags.flag(name if value else f"no_{name}"))
        else:
            words += [flags.flag(name), *map(str, value if isinstance(value, list | tuple) else [value])]
    return words


@dataclass
class Job:
    args: Any
    actor: str
    words: list[str]
    may_differ: tuple[str, ...] = ()  # flags in which a finished run may differ, beside the incidental ones

    @classmethod
    def of_script(cls, script: Any, argv: list[str]) -> "Job":
        args = flags.parse(script.Args, argv=argv)
        if (args.run_dir / "checkpoint.pt").exists():  # the script would take the flags that we leave out from it
            plain = settings.as_plain_values(args).items()
            argv = argv + flags_for(
                {name: value for name, value in plain if bears_on_result(name) and flags.flag(name) not in argv}
            )
        return cls(args, script.Actor.kind, [sys.executable, script.__file__, *argv])

    @property
    def command(self) -> str:
        return shlex.join(self.words)

    @property
    def log(self) -> Path:
        return self.args.run_dir / "log.txt"

    def is_finished(self) -> bool:
        """Whether the folder holds the result of these very flags and this data."""
        try:
            result = json.loads((self.args.run_dir / "result.json").read_text(encoding="utf-8"))
            saved = result["args"]
            path = self.args.dataset_path
            same_data = result["data"]["sha256"] == _sha256(path.expanduser()) if path else result["data"]["origin"] != "custom"
            same_run = same_data and saved["total_timesteps"] == self.args.total_timesteps and result["actor"] == self.actor
        except (OSError, ValueError, KeyError, TypeError):
            return False
        now = settings.as_plain_values(self.args) | {name: saved.get(name) for name in self.may_differ}
        return same_run and not result.get("simulator_fault") and not settings.differences(saved, now)


def bears_on_result(name: str) -> bool:
    return name == "total_timesteps" or name not in settings.INCIDENTAL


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
    if re.search(r"--recipe[= ](?!paper)", " ".join(extra_flags)):
        raise UserError("the grid's variants are the paper's recipe; `python -m benchmark.compare` runs the tuned one")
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
                own = {"env_id": task, "seed": seed, "recipe": "paper", **changes, "exp_name": name, "run_dir": folder}
                jobs.append(Job.of_script(script, [*extra_flags, *flags_for(own)]))
    if jobs[0].args.eval_only:
        raise UserError("--eval-only is for one run at a time: pass it to the script")
    if jobs[0].args.dataset_path and len(tasks) > 1:
        raise UserError("--dataset-path names the data of one task; choose that task with TASKS")
    return jobs
