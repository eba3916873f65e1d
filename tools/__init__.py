"""The `dspark` command line: one module per command."""
