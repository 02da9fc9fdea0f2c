"""The real coordinator and ledger, with stand-ins for the model and the nodes, on a real or a virtual clock."""
