"""The node's side of streams into attempts."""
