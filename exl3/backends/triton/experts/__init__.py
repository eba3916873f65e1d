"""A bank of experts, SwiGLU included."""
