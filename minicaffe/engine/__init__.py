"""Running a graph forward and backward."""
