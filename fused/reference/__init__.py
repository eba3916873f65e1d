"""Each op in plain torch. These define the results, run on the CPU, and are differentiable."""
