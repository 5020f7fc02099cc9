"""Every operator of the graph, one family to a file.

Operands of an elementwise operator have equal ranks, and reductions keep their axes. Images are NCHW.
"""

from tvm_vx.ir.ops.base import *  # noqa: F403
from tvm_vx.ir.ops.composite import *  # noqa: F403
from tvm_vx.ir.ops.conversions import *  # noqa: F403
from tvm_vx.ir.ops.elementwise import *  # noqa: F403
from tvm_vx.ir.ops.gates import *  # noqa: F403
from tvm_vx.ir.ops.layers import *  # noqa: F403
from tvm_vx.ir.ops.movement import *  # noqa: F403
from tvm_vx.ir.ops.recurrent import *  # noqa: F403
from tvm_vx.ir.ops.reductions import *  # noqa: F403
from tvm_vx.ir.ops.selection import *  # noqa: F403
from tvm_vx.ir.ops.structure import *  # noqa: F403
