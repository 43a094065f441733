"""The paper's grid, its report, and the measurements behind the docs."""
