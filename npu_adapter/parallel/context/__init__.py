"""Context parallelism: attention over a sequence that several ranks hold between them."""
