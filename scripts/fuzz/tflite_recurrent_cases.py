"""Small models of TFLite's recurrent operators, for the tests and the manual's table."""

from collections.abc import Callable
from typing import Any

from scripts.common.tflite_graphs import Flat

TANH, RELU6 = 4, 3
STEPS, BATCH, FEATURES, CELLS = 4, 3, 5, 13


def lstm_operands(flat: Flat, coupled: bool = False, peepholes: bool = False, projection: int = 0) -> Any:
    outputs = projection or CELLS

    def gates(*shape: int, present: bool = True, count: int = 4) -> Any:
        return [flat.weights(*shape) if present and (at or not coupled) else None for at in range(count)]

    projecting = [flat.weights(outputs, CELLS), flat.weights(outputs)] if projection else [None, None]
    weights = [
        *gates(CELLS, FEATURES),
        *gates(CELLS, outputs),
        *gates(CELLS, present=peepholes, count=3),
        *gates(CELLS),
        *projecting,
    ]
    return weights, [flat.tensor((BATCH, size), variable=True) for size in (outputs, CELLS)], gates(CELLS)


def sequence_shape(time_major: bool, width: int) -> Any:
    return (STEPS, BATCH, width) if time_major else (BATCH, STEPS, width)


def sequence_lstm(
    flat: Flat, time_major: bool = False, norm: bool = False, clip: float = 0.0, activation: Any = TANH, **parts: Any
) -> Any:
    weights, states, gains = lstm_operands(flat, **parts)
    inputs = [flat.input(sequence_shape(time_major, FEATURES)), *weights, *states, *(gains if norm else [None] * 4)]
    result = flat.tensor(sequence_shape(time_major, parts.get("projection") or CELLS))
    fields = {"fusedActivationFunction": activation, "timeMajor": time_major, "cellClip": clip, "projClip": clip}
    return flat.op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, result, "UnidirectionalSequenceLSTM", **fields)


def one_step_lstm(flat: Flat) -> Any:
    weights, states, _ = lstm_operands(flat)
    inputs = [flat.input((BATCH, FEATURES)), *weights, *states]
    return flat.op("LSTM", inputs, flat.tensor((BATCH, CELLS)), "LSTM", fusedActivationFunction=TANH)


def two_way_lstm(flat: Flat, merge: bool) -> Any:
    (forward, first, _), (backward, second, _) = lstm_operands(flat), lstm_operands(flat)
    inputs = [flat.input(sequence_shape(True, FEATURES)), *forward, *backward, *first, *second, *[None] * 9]
    results = [flat.tensor(sequence_shape(True, CELLS * (1 + merge))) for _ in range(2 - merge)]
    fields = {"fusedActivationFunction": TANH, "timeMajor": True, "mergeOutputs": merge}
    return flat.op("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, results, "BidirectionalSequenceLSTM", **fields)


def rnn_operands(flat: Flat) -> Any:
    return [
        flat.weights(CELLS, FEATURES),
        flat.weights(CELLS, CELLS, scale=0.2),
        flat.weights(CELLS),
        flat.tensor((BATCH, CELLS), variable=True),
    ]


def sequence_rnn(flat: Flat) -> Any:
    inputs = [flat.input(sequence_shape(False, FEATURES)), *rnn_operands(flat)]
    return flat.op(
        "UNIDIRECTIONAL_SEQUENCE_RNN",
        inputs,
        flat.tensor(sequence_shape(False, CELLS)),
        "SequenceRNN",
        fusedActivationFunction=RELU6,
    )


def two_way_rnn(flat: Flat) -> Any:
    inputs = [flat.input(sequence_shape(True, FEATURES)), *rnn_operands(flat), *rnn_operands(flat), None, None, None]
    results = [flat.tensor(sequence_shape(True, CELLS)) for _ in range(2)]
    return flat.op(
        "BIDIRECTIONAL_SEQUENCE_RNN",
        inputs,
        results,
        "BidirectionalSequenceRNN",
        fusedActivationFunction=TANH,
        timeMajor=True,
    )


RECURRENT: dict[str, Callable[[Flat], Any]] = {
    "lstm": sequence_lstm,
    "time major": lambda flat: sequence_lstm(flat, time_major=True),
    "coupled gates": lambda flat: sequence_lstm(flat, coupled=True),
    "peepholes": lambda flat: sequence_lstm(flat, peepholes=True),
    "projection and clips": lambda flat: sequence_lstm(flat, projection=7, clip=0.8),
    "layer norm": lambda flat: sequence_lstm(flat, norm=True, peepholes=True),
    "relu6": lambda flat: sequence_lstm(flat, activation=RELU6),
    "one step": one_step_lstm,
    "both ways": lambda flat: two_way_lstm(flat, merge=False),
    "both ways merged": lambda flat: two_way_lstm(flat, merge=True),
    "rnn": sequence_rnn,
    "rnn both ways": two_way_rnn,
    "rnn one step": lambda flat: flat.op(
        "RNN",
        [flat.input((BATCH, FEATURES)), *rnn_operands(flat)],
        flat.tensor((BATCH, CELLS)),
        "RNN",
        fusedActivationFunction=TANH,
    ),
}
