"""Training a small drafter from text that its target writes."""
