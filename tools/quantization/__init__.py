"""What `dspark quantize` runs."""
