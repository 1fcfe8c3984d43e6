"""Where packed values live: the tile format, arenas, and what a block saves of them."""
