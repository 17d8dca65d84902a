"""The HTTP gateway in front of services. It knows the cluster only through the public client."""
