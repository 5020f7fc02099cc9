"""From a region to TIM-VX calls, and from those to C++ or into the driver."""
