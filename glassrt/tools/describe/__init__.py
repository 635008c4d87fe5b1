"""Describes a program as JSON-ready data, for `Engine.describe`."""
