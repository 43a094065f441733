"""The paper's grid of runs, and launching it for run_all.sh."""
