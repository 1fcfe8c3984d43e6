"""Where packed values live: the tile format, packed tensors and arenas."""
