"""The accelerator back end: the same layers and update rules, traced by JAX and compiled by XLA."""
