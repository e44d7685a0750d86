"""Loads optimizer state in which grouped experts have all weights before their biases."""
