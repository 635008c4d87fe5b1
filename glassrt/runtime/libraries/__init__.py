"""Calls of cuBLASLt and cuDNN. Both are optional, and are loaded when they are first needed."""
