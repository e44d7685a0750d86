"""FP8 in the layers of the TransformerEngine spec."""
