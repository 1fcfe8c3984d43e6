"""The autograd functions: feed-forward blocks, and the stand-ins for the other pieces of a model."""
