"""The entry peer and relay."""
