"""Translates CUDA-specific source as it is imported."""
