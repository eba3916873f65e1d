"""A real Kubernetes control plane, and a stand-in for its one node. Run under tests/deploy/isolated.sh."""
