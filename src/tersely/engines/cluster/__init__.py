"""Training under torchrun. One rank runs the step, and all of them serve its sampler and learner calls."""
