"""Decides from a model's graph whether a server may concatenate requests along the first axis."""
