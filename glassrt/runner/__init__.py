"""Runs one step in a worker process: for the autotuner, for plugin checks and for debug runs."""
