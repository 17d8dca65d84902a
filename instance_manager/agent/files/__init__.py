"""Moving jobs' files between this node and the file store."""
