import os

from support.exllamav3_jobs import ON_CPU

# The stand-ins change the whole process, so `make test-exllamav3` gives these tests one of their own.
# Without them only the SmolLM2 tests are left, as GPU tests of exllamav3's own kernels.
collect_ignore = [] if os.environ.get("DSPARK_TABBYAPI") else ["test_tabby.py"]
if ON_CPU:
    from support import exllamav3_cpu

    exllamav3_cpu.install()
else:
    collect_ignore += ["test_jobs.py", "test_taps.py"]
