"""The bridge between the graph and TVM's Relax."""
