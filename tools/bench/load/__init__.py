"""The work of `dspark bench load`."""
