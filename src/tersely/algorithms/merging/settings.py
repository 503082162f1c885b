"""The options of a selective merge, with DLER's values as defaults. They import no torch."""

from typing import Annotated

from pydantic import Field

from tersely.core.options import Options
from tersely.models.saved.settings import Dtype

KEEP, SCALE = 0.25, 0.7


class MergeSettings(Options):
    keep: Annotated[float, Field(gt=0, le=1)] = KEEP
    scale: float = SCALE
    per_tensor: bool = False
    dtype: Dtype = "auto"
