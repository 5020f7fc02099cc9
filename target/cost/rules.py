"""Break-even points at which a lowering or a pass changes its form, before there is a graph to price."""

from tvm_vx.target.chips import Chip
from tvm_vx.target.cost.prices import board_of

_USABLE_SRAM = 0.9
# Break-even points, each in the unit that its name gives.
_ELEMENTS_SOONER_ON_THE_SHADER = 2_048
_ELEMENTS_FOR_ONE_TP_CORE = 1_024
_ELEMENTS_PER_COPY_START = 5_000
_OUTPUTS_RESCALED_PER_NN_CALL = 1_500
_WEIGHTS_PER_NN_CALL = 4_096
_WEIGHTS_PER_TWO_TRANSPOSES = 32_768
_WEIGHTS_WORTH_JOINING = 16_384
_CPU_OPERATIONS_PER_GRAPH_RUN = 50_000
_SLICES_PER_GATHER = 16
_OUTPUTS_RESCALED_ON_THE_CHIP = 90_000
_OUTPUTS_WORTH_A_RUN = 16_384
_OUTPUTS_WORTH_WIDE_WEIGHTS = 128 * 1024
_CHANNELS_RESCALED_TOGETHER = 96
_CHANNELS_RESCALED_CHEAPLY = 8
_PIXELS_WORTH_A_LAYER = 16_384
_LARGEST_POOL_AS_A_KERNEL = 64


# Placement


def offloading_pays(operations: int, exchanged_elements: int) -> bool:
    """Whether sparing the CPU this much elementwise work is worth a graph run of its own."""
    return operations > _CPU_OPERATIONS_PER_GRAPH_RUN + exchanged_elements


# The forms of an operator


def may_be_tiled(chip: Chip, result_bytes: int) -> bool:
    """Whether a layer's result is too large for the SRAM, so that the driver would run it in tiles."""
    return result_bytes > board_of(chip.name).sram_bytes * _USABLE_SRAM


def sooner_on_the_shader(chip: Chip, elements: int) -> bool:
    """Whether the shader moves this many elements before the TP engine has started."""
    return not chip.stream_processor and elements <= _ELEMENTS_SOONER_ON_THE_SHADER


def one_tp_core_suffices(elements: int) -> bool:
    """Whether one core is done before the commands of the others would pay."""
    return elements <= _ELEMENTS_FOR_ONE_TP_CORE


def converts_on_the_tp(chip: Chip, given: str, made: str, elements: int) -> bool:
    """Whether to spare the shader a start. With few elements, the start is all that a conversion costs."""
    few = elements <= _ELEMENTS_SOONER_ON_THE_SHADER
    return few and (given, made) == ("float16", "uint8") and not chip.stream_processor


def prefers_native_deconv(chip: Chip) -> bool:
    """A stream processor weaves a transposed layer's phases slowly."""
    return chip.stream_processor


def fusing_cells_pays(chip: Chip, is_lstm: bool) -> bool:
    """One call for a recurrent cell spares the shader most of its starts, but takes its sums in fp16.

    An NN engine that cannot write them would need int16 layers and a conversion after each. A stream processor
    runs an unrolled GRU with no shader at all, so its two calls a step would win only if those are cheap.
    """
    return chip.writes_fp16 and (is_lstm or not chip.stream_processor)


def copied_elements(copies: int, elements: int) -> int:
    """The cost of moving a tensor in this many pieces, as the elements that one long copy would move meanwhile."""
    return copies * _ELEMENTS_PER_COPY_START + elements


def slices_beat_a_gather(slices: int) -> bool:
    """Slices and a concat copy nothing, but each is a call."""
    return slices <= _SLICES_PER_GATHER


def splitting_beats_rescaling(layers: int, outputs: int) -> bool:
    return (layers - 1) * _OUTPUTS_RESCALED_PER_NN_CALL < outputs


def channels_rescaled_together(chip: Chip, channels: int, pixels: int, separable: bool) -> int:
    """How many of a layer's channels one convolution should multiply back, or 0 where the shader does it sooner.

    The driver keeps a chain of convolutions on the chip tile by tile, but sends the shader's large operands to DDR.
    The multiplying convolution's work grows with the square of its channels. A channel on its own needs none, which
    pays if it is large and the layer is `separable`: each channel reads only its own input, with no stride.
    """
    if chip.stream_processor or channels * pixels <= _OUTPUTS_RESCALED_ON_THE_CHIP:
        return 0
    alone = separable and pixels >= _PIXELS_WORTH_A_LAYER and channels > _CHANNELS_RESCALED_CHEAPLY
    return 1 if alone else _CHANNELS_RESCALED_TOGETHER


def wide_weights_pay(inputs: int, outputs: int) -> bool:
    """Whether a layer's input in 16 bits, written once and read once, is clearly less to move than its sums."""
    return 3 * inputs <= outputs > _OUTPUTS_WORTH_WIDE_WEIGHTS


def runs_beat_the_shader(runs: int, outputs: int) -> bool:
    return runs * _OUTPUTS_WORTH_A_RUN <= outputs


def groups_can_pay(outputs: int) -> bool:
    """Whether running a layer's channels in groups costs less than running it in 16 bits."""
    return outputs >= _OUTPUTS_WORTH_A_RUN


def pools_cheaply(window: int) -> bool:
    """The driver makes a larger window into one dense layer for each channel."""
    return window <= _LARGEST_POOL_AS_A_KERNEL


def merging_rows_pays(layers: int, weights: int) -> bool:
    """Layers that share their weights read them once, but more than one row needs a transpose on each side."""
    return (layers - 1) * (weights + _WEIGHTS_PER_NN_CALL) > _WEIGHTS_PER_TWO_TRANSPOSES


def joining_directions_pays(recurrent_weights: int) -> bool:
    """Whether a step's fixed costs outweigh the zeros that one layer for both directions adds to the weights."""
    return recurrent_weights <= _WEIGHTS_WORTH_JOINING
