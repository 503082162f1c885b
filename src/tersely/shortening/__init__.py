"""The parts of `tersely shorten`."""
