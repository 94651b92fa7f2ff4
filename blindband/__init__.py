"""Which inputs can reach output i? The names in __all__ are the whole public interface."""

from .api import influence, lost_at, reach
from .audit.blackbox import probe
from .audit.kernel.audit import assert_kernel
from .audit.kernel.calls import probe_kernel
from .audit.model.audit import assert_model
from .audit.reach import assert_reach
from .audit.stream.audit import assert_stream
from .core.layers import SSM, Chunk, Conv, Full, Mask, Window
from .read.config import from_config
from .read.text import parse

__version__ = "0.4.1"
__all__ = ["SSM", "Chunk", "Conv", "Full", "Mask", "Window"]
__all__ += ["from_config", "influence", "lost_at", "parse", "reach"]
__all__ += ["assert_kernel", "assert_model", "assert_reach", "assert_stream"]
__all__ += ["probe", "probe_kernel"]
