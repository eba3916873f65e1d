"""The work of `dspark bench rpc`."""
