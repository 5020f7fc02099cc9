"""Choose the decomposition of LayerNorm, GELU and recurrent cells, which are one node each until here.

    gelu(x)              becomes      x * (0.5 * erf(x / sqrt(2)) + 0.5)
    lstm_cell(z, c)      becomes      s = sigmoid(z);  c' = s[f] * c + s[i] * (2 * s[g] - 1);  s[o] * tanh(c')

Made here, each part gets a format of its own and can fold into its neighbours. A node that is kept goes through
every other pass whole, and a back end that has no call for it spells it out in fp32.
"""

from collections.abc import Callable, Collection

from tvm_vx.ir.builders.decomposition import decomposed
from tvm_vx.ir.graph import Node
from tvm_vx.ir.relax.passes import GraphPass


def Decompose(keep: Collection[str] = (), stays: Callable[[Node], bool] | None = None) -> GraphPass:
    """`keep` takes any of "gelu", "layer_norm", "lstm_cell" and "gru_cell", and `stays` picks single nodes."""
    return GraphPass("Decompose", lambda graph: decomposed(graph, keep, stays))
