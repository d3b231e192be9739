"""Chooses the radices, rows and threads of a kernel by a cost model."""
