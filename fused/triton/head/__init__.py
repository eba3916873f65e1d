"""The kernels that `markov.py` and `sampling.py` launch."""
