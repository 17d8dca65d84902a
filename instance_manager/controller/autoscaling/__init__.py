"""Setting each autoscaled service's count of replicas by its requests."""
