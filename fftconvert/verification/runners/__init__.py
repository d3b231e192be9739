"""Runs models on the CPU, with onnxruntime and NumPy."""
