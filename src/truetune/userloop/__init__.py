"""Private training inside a loop that the user wrote."""
