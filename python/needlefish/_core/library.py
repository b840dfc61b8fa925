"""Loads the C++ library, which registers `torch.ops.needlefish`."""

from importlib.resources import files

import torch

from needlefish._core.refusals import restore_value_errors

torch.ops.load_library(str(files("needlefish") / "libneedlefish_torch.so"))

ops = torch.ops.needlefish
restore_value_errors(ops)
