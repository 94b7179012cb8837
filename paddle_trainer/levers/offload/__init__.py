"""`offload_activations`: tensors that are saved for backward wait off the device until backward needs them."""
