"""What running work uses, as agents report it, and the flag on work whose GPUs are idle."""
