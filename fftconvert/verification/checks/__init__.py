"""The graph, build, kernels and engine checks, and the pipeline that runs them."""
