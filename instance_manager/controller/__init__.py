"""The loop that loads, decides, commits and acts, and the changes that callers ask for."""
