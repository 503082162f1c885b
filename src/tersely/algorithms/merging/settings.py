"""The options of a selective merge, with DLER's values as defaults. This module must not import torch."""

from typing import Annotated

from pydantic import Field

from tersely.core.options import Options
from tersely.models.saved.settings import Dtype

KEEP, SCALE = 0.25, 0.7


class MergeSettings(Options):
    """The merge adds `scale` times the largest `keep` share of the update to the base, and saves as `dtype`.

    That share is taken over the whole model, or with `per_tensor` within each tensor.
    """

    keep: Annotated[float, Field(gt=0, le=1)] = KEEP
    scale: float = SCALE
    per_tensor: bool = False
    dtype: Dtype = "auto"
