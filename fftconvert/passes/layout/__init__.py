"""Rewrites that reduce the data movement around plugin nodes."""
