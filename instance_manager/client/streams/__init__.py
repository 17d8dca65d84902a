"""Two-way streams into a running attempt."""
