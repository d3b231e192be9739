"""Symbolic integers, for graph dimensions, kernel indices and launch parameters alike."""
