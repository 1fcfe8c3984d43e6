"""How ranks meet, sum their gradients, stop together, and name the one that is late."""
