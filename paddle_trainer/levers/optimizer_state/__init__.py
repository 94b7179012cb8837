"""`offload_optimizer_state`."""
