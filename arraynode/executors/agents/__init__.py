"""Runs subtasks on Flyte's agents, which are gRPC services."""
