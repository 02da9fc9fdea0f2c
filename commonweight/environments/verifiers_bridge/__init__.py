"""Trains environments of the verifiers library, which runs in a worker and takes the swarm for an inference server."""
