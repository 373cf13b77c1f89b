"""Config traversal, unwrapping, devices, precision and logging."""
