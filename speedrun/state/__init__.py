"""What a run needs in order to go on, and how that is saved and loaded."""
