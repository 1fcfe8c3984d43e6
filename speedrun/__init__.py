"""What the trainer needs that is not the recipe: settings, data, ranks, checkpoints, logs and their analysis."""
