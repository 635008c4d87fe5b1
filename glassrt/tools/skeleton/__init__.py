"""`glassrt plugin new`: a working plugin and its test, to be filled in."""
