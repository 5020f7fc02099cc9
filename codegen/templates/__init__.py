"""The C++ files that ship with the code generator."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jinja2

from tvm_vx.codegen.npu.calls import BUILTINS, CALLS

_FOLDER = Path(__file__).parent
_REGION_HEADERS = ("vx_region.h", "vx_loader.h", "vx_flag_check.h", "vx_graph.h")
_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.FileSystemLoader(_FOLDER),
    trim_blocks=True,
    keep_trailing_newline=True,
    undefined=jinja2.StrictUndefined,
)


def source_file(name: str) -> str:
    return (_FOLDER / name).read_text()


def render(name: str, /, **values: Any) -> str:
    return _ENVIRONMENT.get_template(f"{name}.j2").render(values)


def headers(calls: Iterable[str]) -> dict[str, str]:
    """The headers of regions that make these calls. Leaving out the rest suits a board's older TIM-VX."""
    return {
        **{name: source_file(f"region/{name}") for name in _REGION_HEADERS},
        "vx_calls.h": render(
            "region/vx_calls.h", builtins=BUILTINS, calls={name: CALLS[name] for name in sorted(set(calls))}
        ),
    }
