"""What the patches of several frameworks share."""
