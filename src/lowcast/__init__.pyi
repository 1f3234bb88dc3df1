# The public API. Type checkers read this file, and so does lazy_loader when the package is imported.

from .api.arrays import assert_close as assert_close
from .api.arrays import conv as conv
from .api.arrays import matmul as matmul
from .api.build import BuildResult as BuildResult
from .api.build import build as build
from .api.compare import CompareResult as CompareResult
from .api.compare import compare as compare
from .api.demo import DemoResult as DemoResult
from .api.demo import demo as demo
from .api.diagnose import DiagnoseResult as DiagnoseResult
from .api.diagnose import diagnose as diagnose
from .api.extract import ExtractResult as ExtractResult
from .api.extract import extract as extract
from .api.inspect import InspectResult as InspectResult
from .api.inspect import inspect as inspect
from .api.lower import lower as lower
from .api.lowered import LowerResult as LowerResult
from .api.plugin import PluginResult as PluginResult
from .api.plugin import plugin as plugin
from .api.probe import ProbeResult as ProbeResult
from .api.probe import probe as probe
from .api.rebatch import RebatchResult as RebatchResult
from .api.rebatch import rebatch as rebatch
from .api.run import RunResult as RunResult
from .api.run import run as run
from .data.checkpoints import Checkpoints as Checkpoints
from .data.images import Images as Images
from .plan import Plan as Plan
from .report.files import write_report as write_report
from .runtime.backends.libraries import custom_ops as custom_ops
from .support.errors import InputError as InputError
from .support.errors import LowcastError as LowcastError
from .support.errors import RunError as RunError
from .targets.resolver import compute_type as compute_type

__version__: str
