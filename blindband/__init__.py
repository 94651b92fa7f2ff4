"""Which inputs can reach output i? The names in __all__ are the whole public interface."""

from .audit.blackbox import probe
from .audit.kernel import assert_kernel
from .audit.model import assert_model
from .audit.reach import assert_reach
from .audit.weights import probe_kernel
from .core.exact import reach
from .core.layers import SSM, Chunk, Conv, Full, Mask, Window
from .core.model import influence
from .core.stream import lost_at
from .read.config import from_config
from .read.text import parse

__all__ = ["SSM", "Chunk", "Conv", "Full", "Mask", "Window"]
__all__ += ["from_config", "influence", "lost_at", "parse", "reach"]
__all__ += ["assert_kernel", "assert_model", "assert_reach", "probe", "probe_kernel"]
