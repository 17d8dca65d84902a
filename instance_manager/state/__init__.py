"""Typed records in the store, their lifecycles, and snapshots of them."""
