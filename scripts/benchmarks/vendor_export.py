"""Runs in acuitylite's own environment: MODEL FOLDER [CALIBRATION] writes the vendor's ovxlib C for a model."""

import sys

import numpy as np
from acuitylib.interface.exporter import OvxlibExporter
from acuitylib.interface.importer import OnnxLoader, TFLiteLoader
from acuitylib.interface.quantization import Quantization

path, folder, *calibration = sys.argv[1:]
model = (TFLiteLoader if path.endswith(".tflite") else OnnxLoader)(path).load()
if calibration:
    arrays = dict(np.load(calibration[0]))
    samples = [dict(zip(arrays, values)) for values in zip(*arrays.values())]
    Quantization(model).quantize(
        input_generator_func=lambda: iter(samples), quantizer="asymmetric_affine", qtype="uint8", iteration=len(samples)
    )
OvxlibExporter(model).export(f"{folder}/model")
