"""What the server, the agent and the client all work out from a workload's record."""
