"""The gRPC server: authentication, the services, and the link to agents."""
