"""Finds the regions in which a converted model differs from the original."""
