"""Turns what a plugin declares and launches into candidates."""
