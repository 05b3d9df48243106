"""Matrix products, and the update that can be fused with one."""
