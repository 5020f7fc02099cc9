"""Ways round the driver's faults that take more than one operator's lowering."""
