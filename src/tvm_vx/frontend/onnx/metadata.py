"""An ONNX file's metadata."""

from dataclasses import replace

import numpy as np
import onnx

from tvm_vx.frontend.metadata import Metadata, of_entries

_ANCHORS = 3


def _anchors(graph: onnx.GraphProto) -> list[float]:
    """A YOLOv5's, which its decoding holds once for every cell of each grid."""
    constants = (attribute.t for node in graph.node if node.op_type == "Constant" for attribute in node.attribute)
    found = set()
    for tensor in (*graph.initializer, *constants):
        fits = len(tensor.dims) == 5 and (*tensor.dims[:2], tensor.dims[4]) == (1, _ANCHORS, 2)
        if fits and tensor.data_type == onnx.TensorProto.FLOAT and not tensor.external_data and min(tensor.dims):
            sizes = onnx.numpy_helper.to_array(tensor).reshape(_ANCHORS, -1, 2)
            if (sizes == sizes[:, :1]).all() and sizes.min() >= 1:
                found.add(tuple(sizes[:, 0].ravel().tolist()))
    return np.ravel(sorted(found, key=sum)).tolist()


def metadata_of(model: onnx.ModelProto, is_cut: bool) -> Metadata:
    found = of_entries({entry.key: entry.value for entry in model.metadata_props})
    return replace(found, anchors=_anchors(model.graph)) if is_cut else found
