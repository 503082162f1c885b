"""What samplers and learners share about a model: loading, chat formats, LoRA, rounding and export."""
