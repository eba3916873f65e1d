"""Products with matrices that need no trellis."""
