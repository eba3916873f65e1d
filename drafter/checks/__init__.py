"""Ways to try a drafter on the machine at hand, with no download."""
