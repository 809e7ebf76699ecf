"""The GRU model: its steps, state filter, network and training."""
