"""Graph passes: match transforms, canonicalize the graph, fuse, and lower to a target."""
