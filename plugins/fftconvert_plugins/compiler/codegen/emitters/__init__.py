"""One emitter for each type of stage."""
