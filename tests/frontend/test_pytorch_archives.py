"""A .pt2 archive gives its graph and its weights, and runs nothing."""

import io
import json
import os
import zipfile

import numpy as np
import pytest

import tvm_vx

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def original():
    module, batch = torch.nn.Linear(4, 4).eval(), torch.export.Dim("batch")
    program = torch.export.export(module, (torch.zeros(2, 4),), dynamic_shapes=({0: batch},))
    torch.export.save(program, stream := io.BytesIO())
    with zipfile.ZipFile(stream) as archive:
        return module, {name.split("/", 1)[1]: archive.read(name) for name in archive.namelist()}


def pickled(marker):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(marker),)

    torch.save(((Marker(),), {}), stream := io.BytesIO())
    return stream.getvalue()


def in_samples(members, marker):
    members["data/sample_inputs/model.pt"] = pickled(marker)


def in_guards(members, marker):
    graph = json.loads(members["models/model.json"])
    members["models/model.json"] = json.dumps(graph | {"guards_code": [f"__import__('os').mkdir('{marker}')"]})


def in_weights(members, marker):
    config = json.loads(members[listing := "data/weights/model_weights_config.json"])
    config["config"]["bias"]["use_pickle"] = True
    members |= {listing: json.dumps(config), f"data/weights/{config['config']['bias']['path_name']}": pickled(marker)}


def in_an_object(members, marker):
    entry = {"path_name": "opaque_obj_0", "is_param": False, "use_pickle": True, "tensor_meta": None}
    members["data/constants/model_constants_config.json"] = json.dumps({"config": {"thing": entry}})
    members["data/constants/opaque_obj_0"] = pickled(marker)


def in_the_graph(old, new):
    def change(members, marker):
        text = members["models/model.json"].decode()
        assert old in text
        members["models/model.json"] = text.replace(old, new.format(marker))

    return change


CASES = {
    "sample inputs": (in_samples, None),
    "guards": (in_guards, None),
    "weights": (in_weights, "'bias' as a pickled object"),
    "constants": (in_an_object, "'thing' as a pickled object"),
    "a size": (in_the_graph('"Symbol(', "\"__import__('os').mkdir('{}') or Symbol("), "the size"),
    "an operator": (in_the_graph("torch.ops.aten.linear.default", "torch.os.mkdir"), "a call of"),
    "a name": (in_the_graph('["input"]', "[\"input=__import__('os').mkdir('{}')\"]"), "the name"),
}


@pytest.mark.parametrize("case", CASES)
def test_code_in_an_archive_is_left_out_or_refused(original, case, tmp_path):
    (module, members), (change, refusal), marker = original, CASES[case], tmp_path / "marker"
    change(members := dict(members), marker)
    with zipfile.ZipFile(path := tmp_path / "model.pt2", "w") as archive:
        for name, content in members.items():
            archive.writestr(f"model/{name}", content)
    if refusal:
        with pytest.raises(tvm_vx.UnsupportedError, match=refusal):
            tvm_vx.load(path, input_shapes={"input": [2, 4]})
    else:
        package, x = tvm_vx.compile(path, "llvm", input_shapes={"input": [2, 4]}), torch.randn(2, 4)
        np.testing.assert_allclose(tvm_vx.run(package, x.numpy())["output"], module(x).detach().numpy(), atol=1e-6)
        assert tvm_vx.verify(path, package, x.numpy()).passed
    assert not marker.exists()
