"""What work costs on an NPU. All of it is estimated: nothing has been measured on silicon.

`prediction` guesses the driver's schedule, `work` counts what a schedule does, `prices` turns the counts into
milliseconds, and `estimate` adds them up. `codegen/cost.py` lowers a graph so that it can be priced.
"""
