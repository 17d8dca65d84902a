"""The node agent: it reports its machine, and runs the attempts that the server assigns to it."""
