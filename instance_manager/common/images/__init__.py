"""What the server and the agent both know of container images."""
