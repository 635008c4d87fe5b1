"""`glassrt plugin check`: tries a plugin at awkward sizes."""
