"""What marks a model or a folder as needing the ghost, and the patches that make other libraries honour the mark."""
