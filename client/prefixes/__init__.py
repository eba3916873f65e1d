"""The client's part in a sidecar's prefix cache: naming rows by their tokens, and seeing them get there."""
