"""What the families' models are made of."""
