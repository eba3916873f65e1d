"""The ways to multiply by a matrix. `selection.py` picks one."""
