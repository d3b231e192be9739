"""Infers the dtype, the symbolic shape and any constant content of every value in a model.

A rule takes a node and the `ValueInfo` of each input that is present, and returns that of the
output. It returns None to defer to ONNX's inference, and raises ValueError, LookupError or
ArithmeticError for a malformed node.
"""
