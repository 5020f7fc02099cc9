"""`inspect`, `ops` and `targets`: what a package holds and costs, and what the NPU can run."""
