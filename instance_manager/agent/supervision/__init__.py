"""What runs inside a supervisor. It uses only the standard library, which keeps it small."""
