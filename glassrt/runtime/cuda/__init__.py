"""The cuda target, on the driver API."""
