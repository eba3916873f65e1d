"""Traces: a target's taps and tokens, saved so that drafters can be scored and calibrated without it."""
