"""From two stored evaluations to a verdict, with its slices, its regressions and its doubts."""
