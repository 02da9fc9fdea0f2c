"""Episodes of many turns: tools, the user's own environments, and search."""
