"""Loading, saving and running a model: what the engines, the verifier and the trainer share."""
