"""The kernel IR: a pipeline of stages, with expressions before, between and after them."""
