"""Taking a camera's frame apart."""

from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Node
from tvm_vx.package.cameras import CHROMA_SPACING


def chroma_axis(camera: str) -> int:
    """Along which a frame in YUV has its luma, and then its chroma."""
    return 1 if camera == "nv12" else 3


def luma_and_chroma(build: Builder, frame: Node, camera: str, size: tuple[int, int]) -> tuple[Node, Node]:
    """Y as [1, 1, rows, columns], and U and V as [1, 2, rows, columns] of their own."""
    (width, height), (across, down) = size, CHROMA_SPACING[camera]
    parts = [height, height // 2] if camera == "nv12" else [1, 1]
    luma, chroma = build.role("planes").split(frame, chroma_axis(camera), parts)
    luma, build = build.role("luma").reshape(luma, (1, 1, height, width)), build.role("chroma")
    return luma, build.transpose(build.reshape(chroma, (1, height // down, width // across, 2)), (0, 3, 1, 2))
