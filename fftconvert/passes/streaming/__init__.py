"""Rewrites an offline model into one that takes a chunk and its state.

Shapes are inferred for a clip of STEPS chunks. Each node's rule, from the table in `rules`, then
maps the streams of its inputs to those of its outputs.
"""
