"""A module for each command, with its options. Torch is imported only when one runs."""
