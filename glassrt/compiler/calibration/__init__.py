"""Runs a model on sample inputs: to choose precisions, and to find where an engine goes wrong."""
