"""BitSparse in a model that was written without it: `patch`, `report`, `estimate` and `pack_saved`."""
