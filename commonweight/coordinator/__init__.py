"""The operator's process: leases, episodes and batches."""
