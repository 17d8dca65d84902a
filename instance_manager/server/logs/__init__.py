"""Attempts' logs: storing them in the file store, deleting them, and reading them from anywhere."""
