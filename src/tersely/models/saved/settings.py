"""The settings of an export. They import no torch."""

from typing import Literal

from tersely.core.options import Options

Dtype = Literal["auto", "bf16", "fp16", "fp32"]


class ExportSettings(Options):
    """These settings say how the trained model is written to RUN/model.

    Attributes:
        dtype: The dtype of its weights. `auto` is the original's. bf16 and fp16 are rounded stochastically,
            which keeps the training.
    """

    dtype: Dtype = "auto"
