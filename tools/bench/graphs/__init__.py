"""The work of `dspark bench graphs`."""
