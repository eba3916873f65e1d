"""The work of `dspark bench sass`."""
