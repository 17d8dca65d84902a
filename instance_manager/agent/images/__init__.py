"""Resolving, pulling and caching container images."""
