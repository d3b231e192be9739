"""Splits a pipeline into passes, and records the launches and temporaries that run them."""
