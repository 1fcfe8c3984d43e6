"""From text and downloads to the rows that each rank trains on."""
