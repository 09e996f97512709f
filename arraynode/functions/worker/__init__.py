"""What runs in a worker or a pod. It needs only the standard library and cloudpickle."""
