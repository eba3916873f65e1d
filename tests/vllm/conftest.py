import os

# These tests need vLLM's environment. `make test-vllm` builds it, and names its Python in this variable.
collect_ignore_glob = [] if os.environ.get("DSPARK_VLLM_PYTHON") else ["test_*.py"]
