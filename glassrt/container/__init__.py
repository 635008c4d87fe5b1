"""The files that users keep: engines and timing caches."""
