"""Turning a folder into chunks and back, without ever following a link out of it."""
