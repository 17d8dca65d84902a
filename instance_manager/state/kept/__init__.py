"""The files that jobs keep: which nodes still owe them, and which have been stored."""
