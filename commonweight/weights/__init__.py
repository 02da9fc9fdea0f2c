"""Content-addressed policies: the store, patches, and following a policy over a transport."""
