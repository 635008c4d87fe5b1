"""Decides which ops share a kernel, which values reach memory, and in what type."""

from glassrt.compiler.fusion.group import Group, Kind, Schedule
from glassrt.compiler.fusion.grouping import schedule_graph
