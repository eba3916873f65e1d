"""The work of `dspark bench matmul`."""
