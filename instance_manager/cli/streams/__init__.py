"""Connecting this terminal, or a local port, to a job."""
