"""Rewrites of a pipeline that keep its results. Each returns a verified pipeline."""
