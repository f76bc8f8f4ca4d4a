"""Queues, and the coordinator that owns tasks. The pipeline and users run on the same ones."""
