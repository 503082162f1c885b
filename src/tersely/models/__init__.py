"""What samplers and learners share about a model: its precision, its memory and its engine."""
