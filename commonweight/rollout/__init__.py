"""Model loading, the sampling rule and the engine that turns token ids into token ids."""
