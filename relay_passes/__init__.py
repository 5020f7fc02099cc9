"""Relax module passes, each usable alone, and builders of recurrent layers."""

from tvm_vx.ir.builders.filter_layout import convert_filter
from tvm_vx.ir.relax.builders import caffe_lstm, gru, lstm, lstm_block_cell, rnn
from tvm_vx.relay_passes.canonical.contiguous_copies import ContiguousCopies
from tvm_vx.relay_passes.canonical.convert_layout import ConvertLayout
from tvm_vx.relay_passes.canonical.decompose import Decompose
from tvm_vx.relay_passes.canonical.fold_affine import FoldAffine
from tvm_vx.relay_passes.canonical.fold_colours import FoldColours
from tvm_vx.relay_passes.canonical.fuse_activations import FuseActivations
from tvm_vx.relay_passes.canonical.lay_out_attention import LayOutAttention
from tvm_vx.relay_passes.canonical.leave_caches_in_place import LeaveCachesInPlace
from tvm_vx.relay_passes.canonical.lower_windows import LowerWindows
from tvm_vx.relay_passes.canonical.merge_fc import MergeFC
from tvm_vx.relay_passes.canonical.recognise_attention import RecogniseAttention
from tvm_vx.relay_passes.canonical.recognise_cells import RecogniseCells
from tvm_vx.relay_passes.canonical.recognise_composites import RecogniseComposites
from tvm_vx.relay_passes.canonical.recognise_tables import RecogniseTables
from tvm_vx.relay_passes.canonical.separate_heads import SeparateHeads
from tvm_vx.relay_passes.canonical.simplify import Simplify
from tvm_vx.relay_passes.canonical.spread_channel_scales import SpreadChannelScales
from tvm_vx.relay_passes.canonical.sum_by_products import SumByProducts
from tvm_vx.relay_passes.canonical.unroll_rnn import UnrollRNN
from tvm_vx.relay_passes.delegates.convolve_for_teflon import ConvolveForTeflon
from tvm_vx.relay_passes.delegates.fit_builtins import FitBuiltins
from tvm_vx.relay_passes.delegates.limit_convolutions import LimitConvolutions
from tvm_vx.relay_passes.delegates.part_by_scale import PartByScale
from tvm_vx.relay_passes.delegates.ungroup_convolutions import UngroupConvolutions
from tvm_vx.relay_passes.folds.fold_depthwise import FoldDepthwise
from tvm_vx.relay_passes.folds.fold_focus import FoldFocus
from tvm_vx.relay_passes.folds.fold_gates import FoldGates
from tvm_vx.relay_passes.folds.fold_shuffles import FoldShuffles
from tvm_vx.relay_passes.folds.fold_sums import FoldSums
from tvm_vx.relay_passes.folds.merge_convolutions import MergeConvolutions
from tvm_vx.relay_passes.folds.move_pointwise import MovePointwise
from tvm_vx.relay_passes.forms.convolve_elementwise import ConvolveElementwise
from tvm_vx.relay_passes.forms.fc_to_conv import FCToConv
from tvm_vx.relay_passes.forms.gather_in_range import GatherInRange
from tvm_vx.relay_passes.forms.keep_codes import KeepCodes
from tvm_vx.relay_passes.forms.lower_deconv import LowerDeconv
from tvm_vx.relay_passes.forms.lower_dilation import LowerDilation
from tvm_vx.relay_passes.forms.lower_strides import LowerStrides
from tvm_vx.relay_passes.forms.rank_on_the_npu import RankOnTheNpu
from tvm_vx.relay_passes.forms.split_kernels import SplitKernels
from tvm_vx.relay_passes.forms.tile_channels import TileChannels
from tvm_vx.relay_passes.forms.trim_kernels import TrimKernels
from tvm_vx.relay_passes.forms.write_in_place import WriteInPlace
from tvm_vx.relay_passes.quantize.balance import Balance
from tvm_vx.relay_passes.quantize.drop_clips import DropClips
from tvm_vx.relay_passes.quantize.equalize import Equalize
from tvm_vx.relay_passes.quantize.group_channels import GroupChannels
from tvm_vx.relay_passes.quantize.lower_per_channel import LowerPerChannel
from tvm_vx.relay_passes.quantize.move_to_fixed_point import MoveToFixedPoint
from tvm_vx.relay_passes.quantize.move_to_uint8 import MoveToUint8
from tvm_vx.relay_passes.quantize.quantize import Quantize
from tvm_vx.relay_passes.quantize.separate_offsets import SeparateOffsets

__all__ = [
    "Balance",
    "ContiguousCopies",
    "ConvertLayout",
    "ConvolveElementwise",
    "ConvolveForTeflon",
    "Decompose",
    "DropClips",
    "Equalize",
    "FCToConv",
    "FitBuiltins",
    "FoldAffine",
    "FoldColours",
    "FoldDepthwise",
    "FoldFocus",
    "FoldGates",
    "FoldShuffles",
    "FoldSums",
    "FuseActivations",
    "GatherInRange",
    "GroupChannels",
    "KeepCodes",
    "LayOutAttention",
    "LeaveCachesInPlace",
    "LimitConvolutions",
    "LowerDeconv",
    "LowerDilation",
    "LowerPerChannel",
    "LowerStrides",
    "LowerWindows",
    "MergeConvolutions",
    "MergeFC",
    "MovePointwise",
    "MoveToFixedPoint",
    "MoveToUint8",
    "PartByScale",
    "Quantize",
    "RankOnTheNpu",
    "RecogniseAttention",
    "RecogniseCells",
    "RecogniseComposites",
    "RecogniseTables",
    "SeparateHeads",
    "SeparateOffsets",
    "Simplify",
    "SplitKernels",
    "SpreadChannelScales",
    "SumByProducts",
    "TileChannels",
    "TrimKernels",
    "UngroupConvolutions",
    "UnrollRNN",
    "WriteInPlace",
    "caffe_lstm",
    "convert_filter",
    "gru",
    "lstm",
    "lstm_block_cell",
    "rnn",
]
