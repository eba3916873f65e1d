"""From the head's logits to drafts: the kernels of `markov.py` and `sampling.py`, and the other heads."""
