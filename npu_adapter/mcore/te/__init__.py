"""Layers with TransformerEngine's names and interface."""
