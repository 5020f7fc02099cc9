"""Who is blamed when a file cannot be imported, and files with several signatures."""

import gzip
import io
import pickle
import zipfile

import numpy as np
import onnx
import pytest

import tvm_vx
from scripts.common.tflite_graphs import Flat
from tests.support import saved, saved_flat
from tvm_vx.frontend.onnx.site import CONVERTERS as ONNX
from tvm_vx.frontend.tflite.site import CONVERTERS as TFLITE


def zipped(member):
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(member, "{}")
    return content.getvalue()


STRANGERS = {
    "web page": b"\xef\xbb\xbf\n\n<!DOCTYPE html><html>",
    "zip archive": zipped("model.onnx"),
    "an archive": gzip.compress(b"model"),
    "PyTorch checkpoint": zipped("archive/data.pkl"),
    "Keras file": zipped("metadata.json"),
    "pickle": pickle.dumps({}),
    "safetensors": b'\x10\0\0\0\0\0\0\0{"w":{}}',
    "JSON": b'{"error": "Invalid username or password."}',
}


@pytest.mark.parametrize("suffix", ["onnx", "tflite"])
@pytest.mark.parametrize("kind", STRANGERS)
def test_a_file_that_is_no_model_is_named(tmp_path, kind, suffix):
    (path := tmp_path / f"model.{suffix}").write_bytes(STRANGERS[kind])
    with pytest.raises(tvm_vx.InputError, match=f"it is .*{kind}"):
        tvm_vx.load(path)


@pytest.fixture(params=["onnx", "tflite"])
def failing_with(request, net, monkeypatch):
    """A valid model whose one operator's converter raises an error."""

    def model(error):
        def converter(_):
            raise error

        monkeypatch.setitem(ONNX, "Tanh", converter)
        monkeypatch.setitem(TFLITE, "TANH", converter)
        if request.param == "onnx":
            return saved(net, net.Tanh(net.input(3), name="t1"))
        flat = Flat()
        return saved_flat(flat, flat.op("TANH", [flat.input((3,))], flat.tensor((3,))))

    return model


def test_our_own_crash_on_a_valid_file_is_called_ours(vxc, failing_with):
    code, _, said = vxc("compile", failing_with(ZeroDivisionError("oops")), "--target", "llvm")
    assert code == 70
    assert all(words in said for words in ("tvm-vx has a fault", "'t1'", "valid"))
    assert "damaged" not in said


def test_a_valid_node_that_we_cannot_take_is_refused_by_name(failing_with):
    with pytest.raises(tvm_vx.UnsupportedError, match=r"(?is)tanh \('t1'\): too odd.*export the model"):
        tvm_vx.load(failing_with(tvm_vx.InputError("too odd")))


def test_a_node_that_the_checker_rejects_is_called_invalid(net):
    with pytest.raises(tvm_vx.InputError, match=r"'bad' \(Add\) is not valid.*broadcast"):
        tvm_vx.load(saved(net, net.Add(net.input("n"), net.weights(4), name="bad")), input_shapes={"x": [3]})
    flat = Flat()
    with pytest.raises(tvm_vx.InputError, match=r"\(ADD\) is not valid.*broadcast"):
        tvm_vx.load(saved_flat(flat, flat.op("ADD", [flat.input((3,)), flat.weights(4)], flat.tensor((4,)), "Add")))


def test_a_constant_that_is_cut_short_is_called_damaged(net):
    y, flat = net.Add(net.input(4), net.weights(4)), Flat()
    net.constants[0].raw_data = net.constants[0].raw_data[:8]
    short = flat.tensor((4,), data=[1, 2])
    for path in saved(net, y), saved_flat(flat, flat.op("ADD", [flat.input((4,)), short], flat.tensor((4,)), "Add")):
        with pytest.raises(tvm_vx.InputError, match="truncated or damaged"):
            tvm_vx.load(path)


def test_an_empty_output(net):
    y = net.MatMul(net.input(3, 2), np.zeros((2, 0), np.float32))
    assert tvm_vx.run(tvm_vx.compile(saved(net, y), "llvm"), net.weights(3, 2))[y].shape == (3, 0)


@pytest.fixture
def two_signatures():
    flat = Flat()
    other = flat.subgraph()
    first = flat.op("TANH", [flat.input((3,))], flat.tensor((3,)))
    flat.signature("encode", {"audio": 0}, {"code": first})
    x, total = other.input((2,)), other.input((2,))
    added = other.op("ADD", [x, total], other.tensor((2,)), "Add")
    outputs = {"sum": added, "sound": other.op("NEG", [added], other.tensor((2,)))}
    other.signature("decode", {"code": x, "total": total}, outputs)
    return saved_flat(flat, first)


def test_several_signatures_are_listed(vxc, two_signatures):
    code, _, said = vxc("compile", two_signatures, "--target", "llvm")
    assert code == 2
    assert all(each in said for each in ("encode: (audio) -> (code)", "decode: (code, total)", "--signature encode"))
    assert "Did you mean 'decode'" in vxc("compile", two_signatures, "--target", "llvm", "--signature", "decod")[2]


@pytest.mark.parametrize(
    ("flags", "output", "wanted"),
    [
        (["--state", "sum=total"], "t3", [[-1, -2], [-4, -6]]),
        (["--freeze", "total=1", "--input-shapes", "code:[2]", "--cut-after", "sum"], "t2", [[2, 3], [4, 5]]),
    ],
)
def test_a_signatures_names_stand_for_its_tensors(vxc, two_signatures, flags, output, wanted):
    np.savez("in.npz", code=np.float32([[1, 2], [3, 4]]))
    assert vxc("compile", two_signatures, "--target", "llvm", "--signature", "decode", *flags, "-o", "p.tar")[0] == 0
    assert tvm_vx.run("p.tar", "in.npz")[output].tolist() == wanted
    assert vxc("verify", two_signatures, "p.tar", "-i", "in.npz", "--per-layer")[0] == 0


def test_a_scatter_outside_its_data_is_refused_by_name(net):
    y = net.ScatterND(net.input(4, 2), np.int64([[7]]), net.input(1, 2), name="spill")
    with pytest.raises(tvm_vx.InputError, match=r"(?s)'spill'.*do not fit its data"):
        tvm_vx.load(saved(net, y))


def test_a_constant_with_surplus_data_is_called_damaged(net):
    model = onnx.load(path := saved(net, net.Add(net.input(4), net.weights(4))))
    model.graph.initializer[0].raw_data *= 2
    onnx.save(model, path)
    with pytest.raises(tvm_vx.InputError, match="truncated or damaged"):
        tvm_vx.load(path)


@pytest.mark.parametrize("condition", [None, np.array(True)])
def test_nested_loops_are_refused_by_their_product(net, condition):
    def loop(depth, source):
        names = [f"{name}{depth}" for name in ("count", "going", "value", "goes_on", "result")]
        work = loop(depth - 1, names[2]) if depth else onnx.helper.make_node("Sin", names[2:3], ["x"])
        work.output[0] = names[4]
        ports = [onnx.ValueInfoProto(name=name) for name in names]
        nodes = [onnx.helper.make_node("Identity", names[1:2], names[3:4]), work]
        body = onnx.helper.make_graph(nodes, "body", ports[:3], ports[3:])
        return onnx.helper.make_node("Loop", [trips, going, source], ["y"], body=body)

    trips, going = net.Identity(np.array(2000)), "" if condition is None else net.Identity(condition)
    net.nodes.append(loop(1, net.input(1, 4)))
    with pytest.raises(tvm_vx.InputError, match="4,000,000 steps"):
        tvm_vx.load(saved(net, "y"))
