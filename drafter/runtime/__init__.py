"""What runs a model: windows, static buffers and graphs."""
