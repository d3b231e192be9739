"""Models as files and as graphs: loading, shape inference, and inserting nodes."""
