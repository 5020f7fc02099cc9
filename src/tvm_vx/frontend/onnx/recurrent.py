"""LSTM, GRU and RNN."""

from collections.abc import Sequence

from tvm_vx.errors import InputError
from tvm_vx.frontend.onnx.site import Site, converts
from tvm_vx.ir.builders.activations import PARAMETERS, Activation
from tvm_vx.ir.builders.recurrent_layers import Options, onnx_layer
from tvm_vx.ir.graph import Node


def _activations(site: Site) -> list[Activation] | None:
    """Each function takes as many values from the two lists as it has parameters."""
    supplies = [iter(site.attr(f"activation_{name}", ())) for name in ("alpha", "beta")]
    found = []
    for name in site.attr("activations", ()):
        count = len(PARAMETERS.get(name.lower(), ()))
        found.append(Activation(name.lower(), *(next(supply, None) for supply in supplies[:count])))
    return found or None


def recurrent(site: Site, kind: str, w: Node, r: Node, further: Sequence[Node | None]) -> list[Node]:
    if (size := site.attr("hidden_size", r.shape[-1])) != r.shape[-1]:
        raise InputError(f"hidden_size is {size} but the recurrent weights are {list(r.shape)}")
    options = Options(
        direction=site.one_of("direction", "forward", "reverse", "bidirectional"),
        batch_first=bool(site.one_of("layout", 0, 1)),
        activations=_activations(site),
        clip=site.attr("clip", None),
        input_forget=kind == "lstm" and bool(site.attr("input_forget", 0)),
        linear_before_reset=kind == "gru" and bool(site.attr("linear_before_reset", 0)),
    )
    return onnx_layer(site.build, kind, options, site[0], w, r, *further)


converts("GRU", "LSTM", "RNN")(lambda site: recurrent(site, site.op_type.lower(), site[1], site[2], site.inputs[3:]))
