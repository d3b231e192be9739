"""Compiles a node into a program. No GPU is needed."""
