"""Messages and gRPC stubs, generated from proto/ by tools/generate_protos.py."""
