"""The Python interface: `build`, `load`, engines and contexts."""
