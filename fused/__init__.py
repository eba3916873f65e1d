"""The ops between the matrix products: Triton kernels, and a torch reference for each. All private."""
