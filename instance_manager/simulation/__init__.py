"""Traces run through the production scheduler and store, with no processes."""
