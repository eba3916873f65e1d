"""What both ends of the wire agree on. CONTRACT.md is the specification.

`reading`, `writing` and `text` are how both ends treat users' files and others' words.
Nothing here imports torch, and the modules that the drafter uses need no other library.
"""
