"""Making a TVM module pass out of a function on graphs."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import tvm
from tvm import relax

from tvm_vx.errors import UnsupportedError
from tvm_vx.ir.graph import Graph
from tvm_vx.ir.relax.reader import read_function
from tvm_vx.ir.relax.writer import write_function

log = logging.getLogger(__name__)

# The graphs of the functions written last, so that a chain of passes does not read each one back.
_RECENT_LIMIT = 4
_recent: OrderedDict[Any, Graph] = OrderedDict()


def _remember(function: Any, graph: Graph) -> Any:
    _recent[function] = graph
    while len(_recent) > _RECENT_LIMIT:
        _recent.popitem(last=False)
    return function


def graph_of(function: Any) -> Graph:
    if function not in _recent:
        _remember(function, read_function(function))
    _recent.move_to_end(function)
    return _recent[function]


def module_of(graph: Graph) -> tvm.IRModule:
    """A module whose `main` returns a tuple of the graph's outputs."""
    function = write_function(graph, as_tuple=True).with_attr("global_symbol", "main")
    return tvm.IRModule({"main": _remember(function, graph)})


def readable_functions(module: tvm.IRModule) -> list[tuple[Any, Any, Graph]]:
    """Each Relax function that is not yet offloaded, with its variable and its graph."""
    found = []
    for variable, function in module.functions_items():
        if isinstance(function, relax.Function) and not (function.attrs and "Codegen" in function.attrs):
            try:
                found.append((variable, function, graph_of(function)))
            except UnsupportedError as error:
                log.warning("The function '%s' is left as it is: %s.", variable.name_hint, error)
    return found


def rewritten(function: Any, graph: Graph, **options: Any) -> Any:
    """`function` with the body of `graph`, keeping its attributes and the form of its result."""
    result = write_function(graph, isinstance(function.ret_ty, relax.TupleType), **options)
    return result.with_attrs(dict(function.attrs.items())) if function.attrs else result


def graph_pass(name: str, transform: Callable[[Graph], Graph], opt_level: int = 0) -> tvm.transform.Pass:
    def apply(module: tvm.IRModule, _: Any) -> tvm.IRModule:
        result = module.clone()
        for variable, function, graph in readable_functions(module):
            if (changed := transform(graph)) is not graph:
                result[variable] = _remember(rewritten(function, changed), changed)
        return result

    return tvm.transform.module_pass(apply, opt_level=opt_level, name=name)
