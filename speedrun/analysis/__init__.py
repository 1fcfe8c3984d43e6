"""Several runs together: planning them as trials, and reading their results."""
