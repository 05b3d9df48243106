"""What can be said about a net or a solver without running it."""
