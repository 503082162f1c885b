"""`tersely shorten`: split the data, steer the training, choose a model, and test it once."""
