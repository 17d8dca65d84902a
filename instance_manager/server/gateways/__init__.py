"""The routing table, and getting it to gateways."""
