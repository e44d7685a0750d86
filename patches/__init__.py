"""One module per patch. Each defines ``PATCH``, named after its file."""
