"""Turns acceptance logs into a report or a calibration: `lines` → `rounds` → `analysis` or `fit`."""
