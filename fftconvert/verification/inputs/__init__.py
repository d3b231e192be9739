"""The inputs of a check: those of the user, generated signals and probes."""
