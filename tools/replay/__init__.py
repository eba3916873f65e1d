"""Scores drafters on a trace, with no target."""
