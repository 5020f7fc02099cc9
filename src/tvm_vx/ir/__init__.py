"""The compiler's graph: nodes, their operators and number formats, and the bridge to and from Relax."""
