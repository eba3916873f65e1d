"""The acceptance log: its lines, what a run puts in them, and the file."""
