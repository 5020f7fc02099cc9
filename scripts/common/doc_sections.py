"""The parts of the manual that scripts write. Each stands between `<!-- NAME -->` and `<!-- end -->`."""

import contextlib
import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PERFORMANCE, TESTING = ROOT / "docs" / "performance.md", ROOT / "docs" / "testing.md"


@contextlib.contextmanager
def section(page: Path, name: str, write: bool) -> Iterator[None]:
    """What is printed inside also replaces the section, if `write` is set."""
    with contextlib.redirect_stdout(io.StringIO()) as stream:
        yield
    print(printed := stream.getvalue())
    if write:
        pattern = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
        text, count = pattern.subn(lambda _: f"\n{printed}\n", page.read_text(), count=1)
        if not count:
            sys.exit(f"{page} has no section '{name}'.")
        page.write_text(text)
