"""Write small recurrent Keras models with TensorFlow's own TFLite converter, as test data.

It needs TensorFlow, which tvm-vx does not, so give it an environment of its own:

    python -m venv keras-env && keras-env/bin/pip install tensorflow-cpu
    keras-env/bin/python scripts/make_keras_models.py FOLDER [NAME_PART ...]

With `tf_keras` installed and TF_USE_LEGACY_KERAS=1 set, the models are those of Keras 2. A file is named
LAYER-FORM-NUMBERS.tflite. The converter crashes on some, so each is made in a child process.
"""

import argparse
import itertools
import multiprocessing
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

keras = tf.keras

STEPS, FEATURES, UNITS = 5, 6, 8
LAYERS = {
    "lstm": lambda **options: keras.layers.LSTM(UNITS, return_sequences=True, **options),
    "gru": lambda **options: keras.layers.GRU(UNITS, return_sequences=True, **options),
    "last_gru": lambda **options: keras.layers.GRU(UNITS, reset_after=False, **options),
    "bilstm": lambda **options: keras.layers.Bidirectional(keras.layers.LSTM(UNITS, return_sequences=True, **options)),
    "cell": lambda **options: keras.layers.RNN(keras.layers.SimpleRNNCell(UNITS), return_sequences=True, **options),
}
FORMS = {
    "looped": {},
    "unrolled": {"unroll": True},
    "open_batch": {},
    "stateful": {"stateful": True},
    "stateful_unrolled": {"stateful": True, "unroll": True},
}
NUMBERS = {
    "float": None,
    "int8": tf.lite.OpsSet.TFLITE_BUILTINS_INT8,
    "16x8": tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8,
}


def converted(layer: str, form: str, numbers: str) -> bytes:
    keras.utils.set_random_seed(0)
    x = keras.Input((STEPS, FEATURES), batch_size=None if form == "open_batch" else 1, name="frames")
    model = keras.Model(x, keras.layers.Dense(4)(LAYERS[layer](**FORMS[form])(x)))
    with tempfile.TemporaryDirectory() as scratch:
        converter = tf.lite.TFLiteConverter.from_keras_model(model)
        if "stateful" in form:  # Only a saved model keeps a layer's variables.
            archive = keras.export.ExportArchive()
            archive.track(model)
            archive.add_endpoint("serve", lambda frames: model(frames), [tf.TensorSpec(x.shape, name="frames")])
            archive.write_out(scratch)
            converter = tf.lite.TFLiteConverter.from_saved_model(scratch, signature_keys=["serving_default"])
        if form == "open_batch":  # What the converter's own error tells users to set.
            converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS]
            converter._experimental_lower_tensor_list_ops = False
        if kernels := NUMBERS[numbers]:
            frames = np.random.default_rng(0).normal(0, 1, (64, 1, 1, STEPS, FEATURES)).astype(np.float32)
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.representative_dataset = lambda: map(list, frames)
            converter.target_spec.supported_ops = [kernels, tf.lite.OpsSet.TFLITE_BUILTINS]
        return bytes(converter.convert())


def write(path: Path) -> None:
    path.write_bytes(converted(*path.stem.split("-")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=[""], help="write only the models whose names hold one of these")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for layer, form, numbers in itertools.product(LAYERS, FORMS, NUMBERS):
        name = f"{layer}-{form}-{numbers}"
        if any(part in name for part in arguments.names) and (form != "open_batch" or numbers == "float"):
            child = multiprocessing.get_context("fork").Process(
                target=write, args=[arguments.folder / f"{name}.tflite"]
            )
            child.start()
            child.join()
            print(
                f"{name}: {f'the converter failed with {child.exitcode}' if child.exitcode else 'written'}", flush=True
            )


if __name__ == "__main__":
    main()
