"""Verifies that a converted model computes what the original does. Shares no code with `passes`."""
