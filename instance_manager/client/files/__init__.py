"""Moving folders between this machine and the file store."""
