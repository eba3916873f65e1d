"""Benchmarks. Speed claims are ratios, measured side by side in one run."""
