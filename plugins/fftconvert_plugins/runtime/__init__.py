"""Reads and launches compiled programs. It imports nothing from the compiler."""
