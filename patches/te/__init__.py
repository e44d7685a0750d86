"""What TransformerEngine and Apex would supply."""
