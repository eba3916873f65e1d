"""The work of `dspark bench card`. `supervisor` runs each part of `plan` in a process of its own."""
