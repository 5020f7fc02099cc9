"""Cutting a long unrolled layer into equal runs of steps, so that one NPU graph serves them all."""

import itertools
from collections import defaultdict
from dataclasses import replace

import numpy as np

from tvm_vx.ir import ops
from tvm_vx.ir.builders.builder import Builder
from tvm_vx.ir.graph import Graph, Node

LONGEST_WHOLE = 128
"""The most steps that stay in one graph."""
CHUNK_STEPS = 32

Chunk = tuple[str, int]


def find_chunks(graph: Graph) -> dict[Node, Chunk]:
    steps = {node: node.origin.step for node in graph.nodes if node.origin.step is not None}
    long = {node.origin.source for node, step in steps.items() if step >= LONGEST_WHOLE}
    return {
        node: (node.origin.source, step // CHUNK_STEPS) for node, step in steps.items() if node.origin.source in long
    }


def with_chunk_boundaries(graph: Graph) -> Graph:
    """Each chunk gets its own part of a sequence that it reads, and joins its own part of one that it writes."""
    chunks = find_chunks(graph)
    readers: dict[tuple[Node, Chunk], list[Node]] = defaultdict(list)
    for node, chunk in chunks.items():
        if node.is_time_slice:
            readers[node.args[0], chunk].append(node)
    parts: dict[tuple[Node, Chunk], tuple[Node, list[int]]] = {}

    def rule(node: Node, old: Node) -> Node | None:
        if old in chunks and old.is_time_slice:
            if (key := (old.args[0], chunks[old])) not in parts:
                first = np.min([each.as_(ops.Slice).begin for each in readers[key]], 0).tolist()
                last = np.max([each.as_(ops.Slice).end for each in readers[key]], 0).tolist()
                whole = Builder(replace(old.origin, step=None))
                parts[key] = whole.index(node.args[0], [*map(range, first, last)]), first
            part, first = parts[key]
            cut = node.as_(ops.Slice)
            begin, end = np.subtract([cut.begin, cut.end], first).tolist()
            return Builder(node.origin).like(node, part, operator=replace(cut, begin=begin, end=end))
        if node.is_a(ops.Concat) and old not in chunks and any(arg in chunks for arg in old.args):
            runs = itertools.groupby(zip(node.args, old.args), lambda pair: chunks.get(pair[1]))
            joined = []
            for chunk, pairs in runs:
                run = [new for new, _ in pairs]
                joined += [Builder(run[-1].origin).concat(run, node.as_(ops.AlongAxis).axis)] if chunk else run
            return Builder(node.origin).rounded(
                Builder(node.origin).concat(joined, node.as_(ops.AlongAxis).axis), node.format
            )
        return None

    return graph.rewrite(rule) if chunks else graph
