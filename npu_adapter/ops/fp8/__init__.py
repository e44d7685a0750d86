"""FP8 on an A5, with TransformerEngine's scales and rounding.

`recipes` turns a tensor into the operands of a linear's three matmuls, on the kernels of
`quantizers`, and `matmuls` multiplies them. `plain` does what those kernels do in plain torch.
"""
