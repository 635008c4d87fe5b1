"""The server without Ray: front-end processes, and one process for each engine."""
