"""What you need to write a part of your own: a base class for each slot, and the values they handle."""

from tersely.chat import ChatModelSettings, Question, Reply
from tersely.methods.advantages import Advantage
from tersely.methods.filters import Filter
from tersely.methods.limits import Limit
from tersely.methods.losses import Loss
from tersely.methods.refiners import Refiner
from tersely.methods.rewards import Reward
from tersely.methods.workbench import Workbench
from tersely.types import Example, Grade, Group, Message, Plan, Problem, Rollout, TokenScores

__all__ = [
    "Advantage",
    "ChatModelSettings",
    "Example",
    "Filter",
    "Grade",
    "Group",
    "Limit",
    "Loss",
    "Message",
    "Plan",
    "Problem",
    "Question",
    "Refiner",
    "Reply",
    "Reward",
    "Rollout",
    "TokenScores",
    "Workbench",
]
