"""Benchmarks and the tuning of the planner. They need a GPU and PyTorch."""
