"""A module for each `dspark bench` command."""
