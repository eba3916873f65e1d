import os

import pytest
from prometheus_client import CollectorRegistry

from dspark.client import Client, Step
from dspark.engines.metrics import _Collector
from dspark.engines.tally import Tally
from support.fake_drafter import FakeDrafter, random_taps
from support.sidecar import PATIENCE, ThreadSidecar

# These need programs, which `make test-deploy` and `make test-kubernetes` install and name in this variable.
_WITH_TOOLS = ["test_chart.py", "test_compose.py", "test_kubernetes.py", "test_promtool.py"]
collect_ignore = [] if os.environ.get("DSPARK_DEPLOY_TOOLS") else _WITH_TOOLS


@pytest.fixture(scope="session")
def exported():
    """The samples that a real sidecar and a real engine's collector give after one round."""
    registry, tally = CollectorRegistry(), Tally()
    with ThreadSidecar(FakeDrafter()) as sidecar, Client(sidecar.endpoint, PATIENCE) as client:
        [draft] = client.step([Step("request", random_taps(3), 0, 1)])
        tally.count_rounds([draft.status])
        tally.count_verified(len(draft.ids), 2)
        tally.report()
        registry.register(sidecar.server.metrics)
        registry.register(_Collector(tally, client))
        return [sample for family in registry.collect() for sample in family.samples]
