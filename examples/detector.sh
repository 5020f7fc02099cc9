#!/bin/sh
# From a detector and two folders of photos to drawn boxes. The flags after them say what the model expects:
#
#     examples/detector.sh yolox_nano.onnx photos/calibration photos/test --channel-order bgr --std 1 --fit letterbox
set -eu
model=${1:?Give a model, a folder of photos to calibrate on, and one to test on}
calibration=$2 test=$3
shift 3

vxc compile "$model" --target imx8mp --calibration "$calibration" -o detector.tar "$@"
vxc run detector.tar -i "$test" --draw found
vxc verify "$model" detector.tar -i "$test" --draw drawn --html report.html
