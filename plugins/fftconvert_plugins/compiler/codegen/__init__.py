"""Generates the CUDA source of a kernel."""
