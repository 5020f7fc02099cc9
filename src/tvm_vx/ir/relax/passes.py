"""Between TVM's modules and graphs: reading and writing functions, and passes that work on both."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import tvm
from tvm import relax

from tvm_vx.errors import UnsupportedError
from tvm_vx.ir.graph import Graph
from tvm_vx.ir.relax.calls import inlined, is_offloaded, with_callees
from tvm_vx.ir.relax.reader import read_function
from tvm_vx.ir.relax.writer import write_function

log = logging.getLogger(__name__)


def module_of(graph: Graph) -> tvm.IRModule:
    """A module whose `main` returns a tuple of the graph's outputs."""
    return tvm.IRModule({"main": write_function(graph, as_tuple=True).with_attr("global_symbol", "main")})


def readable_functions(
    module: tvm.IRModule, only_public: bool = False, quietly: bool = False
) -> list[tuple[Any, Any, Graph]]:
    """Each Relax function that is not yet offloaded, with its variable and its graph. A graph includes its callees."""
    found = []
    functions = [
        pair for pair in module.functions_items() if isinstance(pair[1], relax.Function) and not is_offloaded(pair[1])
    ]
    public = [pair for pair in functions if "global_symbol" in pair[1].attrs or pair[0].name_hint == "main"]
    for variable, function in sorted((only_public and public) or functions, key=lambda pair: pair[0].name_hint):
        try:
            found.append((variable, function, with_callees(read_function(inlined(function, module)), module)))
        except UnsupportedError as error:
            if not quietly:
                log.warning("The function '%s' is left as it is: %s.", variable.name_hint, error)
    return found


def rewritten(function: Any, graph: Graph, callees: Mapping[str, Any] | None = None) -> Any:
    """`function` with the body of `graph`, keeping its attributes and the form of its result."""
    return with_attrs_of(function, write_function(graph, isinstance(function.ret_ty, relax.TupleType), callees))


def with_attrs_of(function: Any, result: Any) -> Any:
    return result.with_attrs(dict(function.attrs.items())) if function.attrs else result


class GraphPass(tvm.transform.ModulePass):
    """A TVM module pass. A chain of them can call `on_graph` instead, and skip writing Relax between each two."""

    __slots__ = ("on_graph",)

    def __init__(self, name: str, on_graph: Callable[[Graph], Graph], opt_level: int = 0) -> None:
        def apply(module: tvm.IRModule, _: Any) -> tvm.IRModule:
            result = module.clone()
            for variable, function, graph in readable_functions(module):
                if (changed := on_graph(graph)) is not graph:
                    result[variable] = rewritten(function, changed)
            return result

        info = tvm.transform.PassInfo(opt_level, name, [])
        self.__init_handle_by_constructor__(tvm.get_global_func("transform.MakeModulePass"), apply, info)
        self.on_graph = on_graph
