"""NumPy indices into a site's reaped value, resolved into executions and parts of one."""
