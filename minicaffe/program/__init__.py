"""A pass as data: layers are traced into a program, which pure functions rewrite."""
