"""One script for each record, and the timer, record writer and plotter that they share."""
