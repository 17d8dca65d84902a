"""Providers start, list and stop machines."""
