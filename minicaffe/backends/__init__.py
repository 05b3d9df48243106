"""Back ends: where the arithmetic runs."""
