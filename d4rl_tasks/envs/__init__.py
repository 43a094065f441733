"""The simulators, and the corrections that make them D4RL's."""
