"""BitSparse in a model that was written without it."""
