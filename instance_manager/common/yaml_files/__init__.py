"""The YAML and JSON files that users write: reading them, and checking their keys and values."""
