"""Builds, packages and runs TensorRT engines. No other package imports TensorRT."""
