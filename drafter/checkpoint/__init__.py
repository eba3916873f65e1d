"""A checkpoint's files: finding, checking, reading and writing them."""
