"""A training run from end to end: planning it, watching it, and keeping what it leaves."""
