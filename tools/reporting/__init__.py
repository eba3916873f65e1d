"""Turns acceptance logs into a report or a calibration: `_lines` → `_rounds` → `_analysis` or `_fit`."""
