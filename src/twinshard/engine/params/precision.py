"""Mixed precision: the dtype that each parameter is all-gathered and computed in."""

import torch
from torch import nn

from twinshard.options import Options


class Precision:
    """The dtypes of one model's unsharded weights. It is valid for as long as the model's structure is."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root

    def dtype_of(self, parameter: nn.Parameter, options: Options) -> torch.dtype:
        return options.param_dtype if options.param_dtype and parameter.is_floating_point() else parameter.dtype
