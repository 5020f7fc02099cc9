"""Reports as self-contained HTML pages."""

from pathlib import Path
from typing import Any

import jinja2

from tvm_vx.destinations import SEAL, sealed


def render_page(template: Path, /, **values: Any) -> bytes:
    """Every value is escaped, so that a model's names stay text."""
    loader = jinja2.FileSystemLoader(template.parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    environment.filters["count"] = lambda value: "-" if value is None else f"{value:,}"
    page = environment.get_template(template.name).render(values)
    return sealed(f"{page}\n<!-- {SEAL} -->\n".encode())
