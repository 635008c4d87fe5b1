"""Ways to look into a graph or a plan: comparisons, debug runs and the report."""
