#!/usr/bin/env bash
# Run the paper's grid (benchmark/grid/variants.py), then write the report. Run it again to go on after a stop.
#
#   bash benchmark/run_all.sh
#   TABLES=4 TASKS="hopper-medium-v0 pen-expert-v0" SEEDS=0 bash benchmark/run_all.sh --total-timesteps 100000
#
# Flags go to the scripts. These variables choose the runs and the place (docs/grid.md):
#   TABLES, VARIANTS, TASKS, SEEDS   lists that narrow the grid
#   RUNS_DIR, REPORT_DIR             where to write; runs/grid and report
#   WORKERS                          runs at a time; one for each GPU, or else for each core
#   DRY_RUN=1                        print the commands and run nothing
#   SLURM=1, SBATCH_ARGS             submit job arrays, with these further options to sbatch
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
PYTHONPATH="$root${PYTHONPATH:+:$PYTHONPATH}" exec "${PYTHON:-python}" -P -m benchmark.grid.launch "$@"
