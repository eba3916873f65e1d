"""What both ends of the wire agree on. CONTRACT.md is the specification.

Nothing here imports torch. The drafter uses `arguments`, `info` and `window`, which need no other library.
"""
