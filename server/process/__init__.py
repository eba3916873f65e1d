"""The processes around a server: start-up, signals, exit codes and replicas."""
