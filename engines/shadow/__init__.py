"""Shadow mode: the sidecar drafts at every position, and the drafts are scored but never used."""
