"""The papers' formulas, as parts that fill the six slots of a training step."""
