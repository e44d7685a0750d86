"""``torch.npu``: the part of the real module that training uses, with its quirks and gaps."""

import torch

from . import amp as amp
from . import utils as utils
from ._autocast import *  # noqa: F403
from ._current_stream import *  # noqa: F403
from ._device import *  # noqa: F403
from ._graphs import *  # noqa: F403
from ._mstx import *  # noqa: F403
from ._options import *  # noqa: F403
from ._typed_tensors import *  # noqa: F403
from .memory import *  # noqa: F403
from .random import *  # noqa: F403
from .streams import *  # noqa: F403

# Both are rebound when the device is initialised.
default_generators: tuple[torch.Generator, ...] = ()
_initialized = False
