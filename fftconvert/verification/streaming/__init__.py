"""Runs a streaming model over many chunks with its state carried, so that drift shows."""
