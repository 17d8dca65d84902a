"""Holding each attempt to its claim, with a cgroup of its own."""
