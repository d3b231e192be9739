"""Times the targets on this GPU, or without one on the CPU."""
