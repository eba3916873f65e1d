"""The `dspark` command line, and the work behind it."""
