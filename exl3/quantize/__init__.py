"""Floats to EXL3."""
