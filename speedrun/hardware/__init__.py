"""The machine under a run: what it must have, what fits on it, and what a step takes of it."""
