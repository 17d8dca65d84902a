"""Small helpers that the server, the agent and the client share."""
