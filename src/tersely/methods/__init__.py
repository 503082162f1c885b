"""The parts that fill the six slots of a training step."""

from tersely.methods import function_reward, length_rewards

# A config can name a part once its module is loaded.
__all__ = ["function_reward", "length_rewards"]
