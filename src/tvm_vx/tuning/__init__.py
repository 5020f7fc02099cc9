"""Searching the choices of the NPU passes and the schedules of CPU kernels."""
