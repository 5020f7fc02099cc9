#!/bin/sh
# Two models in one C program. The zoo's recipes face_detection and face_landmark say where the files come from.
# Any further arguments go to CMake:
#
#     examples/faces/build.sh face_detection_ptq.tflite face_landmark_ptq.tflite
set -eu
detector=${1:?Give a face detector and a model of landmarks} mesh=$2
shift 2

pixels="--target ${TARGET:-imx8mp} --mean 127.5 --std 127.5 --output-format c"
vxc compile "$detector" $pixels --task detect --fit letterbox --pad-value 0 --name detector -o faces/detector
vxc compile "$mesh" $pixels --task pose --pad-value 0 --name mesh -o faces/mesh
cmake -S "$(dirname "$0")" -B faces/build -DEXPORTS="$PWD/faces" "$@"
cmake --build faces/build --target faces
