"""Simulated plants in engineering units, each with a log to learn from and a model-based controller to compare with."""
