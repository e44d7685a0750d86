"""Forwards the CUDA requests of code that is not translated."""
