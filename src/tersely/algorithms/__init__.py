"""The parts that fill the six slots of a training step."""

from tersely.algorithms import distillation, function_reward, length_rewards, process_rewards
from tersely.algorithms.critique import refiner as critique

# A config can name a part once its module is loaded.
__all__ = ["critique", "distillation", "function_reward", "length_rewards", "process_rewards"]
