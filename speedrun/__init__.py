"""What the trainer needs that is not the recipe: settings, shards, ranks, checkpoints, logs and its own kernels."""
