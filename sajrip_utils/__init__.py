"""What surrounds a run: flags, the run folder, checkpoints, logs, evaluation, export and speed. None of it is the algorithm."""
