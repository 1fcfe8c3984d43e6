"""What a run writes about itself, and how that is read again."""
