"""A .pt2 archive without the parts that PyTorch would run as code.

`torch.export.load` unpickles sample inputs and some weights, evaluates symbolic sizes, imports the modules that a
call's structure names, and writes names into Python source. So it only ever gets a checked copy of the graph and
the weights.
"""

import ast
import io
import json
import re
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tvm_vx import limits
from tvm_vx.errors import InputError, UnsupportedError

_GRAPH, _SAMPLES = "models/model.json", "data/sample_inputs/model.pt"
_PLAIN = ("archive_format", "archive_version", ".data/version", "byteorder")
_STORES = {"weights": "weight_", "constants": "tensor_"}
"""Each folder of tensors, and how its files' names start. PyTorch unpickles those that start otherwise."""
_BEFORE_2_8 = "serialized_exported_program.json"
_OPERATOR = re.compile(
    r"torch\.ops(\.(?!__(class|dict|init|call))\w+){2,3}|torch\.(sym_[a-z]+|_sym_sqrt)|math\.[a-z0-9]+"
    r"|_operator\.(getitem|add|sub|mul|truediv|floordiv|mod|pow|neg|pos|eq|ne|lt|le|gt|ge|and_|or_|not_|lshift|rshift)",
    re.ASCII,
)
_REACHES_OUTSIDE = re.compile(r"torch\.ops\.(aten\.(from_file|save|_?print)|debugprims|_?c10d\w*|prim|inductor)\..*")
_SIZE_NAME = re.compile(r"[A-Z]\w*|floor|ceiling|oo|int_oo|true|false|(s|u|zf|zuf)\d+", re.ASCII)
_SIZE_SYNTAX = ast.Expression, ast.Call, ast.keyword, ast.Load, ast.UnaryOp, ast.unaryop, ast.BinOp, ast.operator
_NAME = re.compile(r"\w*")
_PATH = re.compile(r"[^\"'\\\r\n]*")
_IDENTIFIERS = ("name", "as_name", "forward_arg_names", "field_names", "user_input_name")
_CODE = "which would run code from the archive"


def _refuse(what: str) -> UnsupportedError:
    return UnsupportedError(f"it holds {what}. Export a module of plain tensors and operators, or export to ONNX")


def _is_a_size(text: str) -> bool:
    """Whether it is arithmetic on symbols and numbers, as SymPy spells that."""
    nodes = list(ast.walk(ast.parse(text, mode="eval")))
    calls = [node for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]
    named = {id(arg) for call in calls if ast.unparse(call.func) in ("Symbol", "Float") for arg in call.args[:1]}

    def is_harmless(node: ast.AST) -> bool:
        if isinstance(node, ast.Name):
            return bool(_SIZE_NAME.fullmatch(node.id))
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return id(node) in named and bool(re.fullmatch(r"[\w.+-]+", node.value, re.ASCII))
        return isinstance(node, (ast.Constant, ast.Tuple, *_SIZE_SYNTAX))

    return all(map(is_harmless, nodes))


def _texts(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Every string, with the key that it stands under."""
    if isinstance(value, dict):
        for inner, each in value.items():
            yield "key", inner
            yield from _texts(each, inner) if inner != "metadata" else ()
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each, key)
    elif isinstance(value, str):
        yield key, value


def _check_structure(spec: str, are_arguments: bool) -> None:
    """Of a call's arguments or results."""
    for key, text in _texts(json.loads(spec)):
        if key in ("default_factory_module", "fqn") or "__enum__" in text or text == "collections.defaultdict":
            raise _refuse(f"an enum or a defaultdict among its inputs or outputs, {_CODE}")
        if are_arguments and key == "context" and text.startswith("["):
            _check_texts([json.loads(text)])


def _check_texts(content: Any) -> None:
    for key, text in _texts(content):
        if key in ("target", "as_operator"):
            if not _OPERATOR.fullmatch(text) or _REACHES_OUTSIDE.fullmatch(text):
                raise _refuse(f"a call of {text[:80]!r}, which is no operator on tensors")
        elif key in ("in_spec", "out_spec"):
            _check_structure(text, key == "in_spec")
        elif key == "expr_str":
            if not _is_a_size(text):
                raise _refuse(f"the size {text[:80]!r}, {_CODE}")
        elif not (_NAME if key in _IDENTIFIERS else _PATH).fullmatch(text):
            raise _refuse(f"the name {text[:80]!r}, {_CODE}")


def _without_notes(entry: dict[str, Any]) -> dict[str, Any]:
    """Guards are Python source. Of a node's notes only the module's name is needed."""
    entry.pop("guards_code", None)
    if "metadata" in entry:
        stack = entry["metadata"].get("nn_module_stack")
        entry["metadata"] = {"nn_module_stack": stack} if stack else {}
    return entry


def _checked_graph(content: bytes) -> bytes:
    graph = json.loads(content, object_hook=_without_notes)
    _check_texts(graph)
    return json.dumps(graph).encode()


def _plain_tensors(content: bytes, name: str) -> bytes:
    """PyTorch's restricted reader builds tensors and nothing else."""
    try:
        tensors = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True) if content else {}
    except Exception as error:  # PyTorch's errors share no narrower base.
        raise _refuse(f"'{name}' as a pickled object, {_CODE}") from error
    torch.save(tensors, stream := io.BytesIO())
    return stream.getvalue()


class _Copy:
    def __init__(self, given: zipfile.ZipFile, made: zipfile.ZipFile, root: str) -> None:
        self._given, self._made, self._root = given, made, root

    def has(self, name: str) -> bool:
        return self._root + name in self._given.NameToInfo

    def read(self, name: str) -> bytes:
        return self._given.read(self._root + name)

    def write(self, name: str, content: bytes) -> None:
        self._made.writestr(f"model/{name}", content)

    def keep(self, name: str) -> None:
        with self._given.open(self._root + name) as source, self._made.open(f"model/{name}", "w") as copy:
            shutil.copyfileobj(source, copy)

    def store(self, kind: str, start: str) -> None:
        if self.has(whole := f"data/{kind}/model.pt"):  # As PyTorch 2.8 wrote them.
            self.write(whole, _plain_tensors(self.read(whole), whole))
            return
        config = json.loads(self.read(listing := f"data/{kind}/model_{kind}_config.json"))
        _check_texts(config)
        pickled = {entry["path_name"] for entry in config["config"].values() if entry["use_pickle"]}
        for file, name in {entry["path_name"]: name for name, entry in config["config"].items()}.items():
            if not re.fullmatch(rf"{start}\d+", file):
                raise _refuse(f"'{name}' as a pickled object, {_CODE}")
            if file in pickled:
                self.write(f"data/{kind}/{file}", _plain_tensors(self.read(f"data/{kind}/{file}"), name))
            else:
                self.keep(f"data/{kind}/{file}")
        self.write(listing, json.dumps(config).encode())


def _copy_current(copy: _Copy) -> None:
    for name in filter(copy.has, _PLAIN):
        copy.keep(name)
    copy.write(_GRAPH, _checked_graph(copy.read(_GRAPH)))
    copy.write(_SAMPLES, b"")
    for kind, start in _STORES.items():
        copy.store(kind, start)


def _copy_earlier(given: zipfile.ZipFile, made: zipfile.ZipFile) -> None:
    made.writestr("version", given.read("version"))
    made.writestr(_BEFORE_2_8, _checked_graph(given.read(_BEFORE_2_8)))
    made.writestr("serialized_example_inputs.pt", b"")
    for name in ("serialized_state_dict.pt", "serialized_constants.pt"):
        made.writestr(name, _plain_tensors(given.read(name), name))


def copy_without_code(source: Path, destination: Path) -> None:
    with zipfile.ZipFile(source) as given, zipfile.ZipFile(destination, "w") as made:
        if sum(member.file_size for member in given.infolist()) > limits.FILE_BYTES:
            raise InputError(f"it unpacks to more than the limit of {limits.FILE_BYTES >> 30} GiB")
        if _BEFORE_2_8 in given.NameToInfo:
            _copy_earlier(given, made)
        elif roots := [name.removesuffix(_GRAPH) for name in given.namelist() if name.endswith(f"/{_GRAPH}")]:
            _copy_current(_Copy(given, made, roots[0]))
        else:
            raise InputError("it holds no exported program. Write it with torch.export.save")
