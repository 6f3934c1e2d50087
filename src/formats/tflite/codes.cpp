#include "formats/tflite/codes.h"

#include <algorithm>

#include "formats/lowering.h"

namespace regraft::tflite {
namespace {

/// By code. A resource and a variant have none.
constexpr DType kDtypes[] = {
    DType::float32, DType::float16,   DType::int32,  DType::uint8,   DType::int64,      DType::string, DType::boolean,
    DType::int16,   DType::complex64, DType::int8,   DType::float64, DType::complex128, DType::uint64, DType::unknown,
    DType::unknown, DType::uint32,    DType::uint16, DType::int4,    DType::bfloat16,   DType::int2,   DType::uint4};

constexpr std::string_view kActivated = "fused_activation_function:a";
constexpr std::string_view kPool =
    "padding:p stride_w:i stride_h:i filter_width:i filter_height:i fused_activation_function:a";
constexpr std::string_view kConv =
    "padding:p stride_w:i stride_h:i fused_activation_function:a dilation_w_factor:i=1 dilation_h_factor:i=1";
constexpr std::string_view kDepthwise =
    "padding:p stride_w:i stride_h:i depth_multiplier:i fused_activation_function:a dilation_w_factor:i=1 "
    "dilation_h_factor:i=1";
constexpr std::string_view kConv3d =
    "padding:p stride_d:i stride_w:i stride_h:i fused_activation_function:a dilation_d_factor:i=1 "
    "dilation_w_factor:i=1 dilation_h_factor:i=1";
constexpr std::string_view kLstm =
    "fused_activation_function:a cell_clip:f proj_clip:f time_major:b :_ diagonal_recurrent_tensors:b";
constexpr std::string_view kMasks =
    "begin_mask:i end_mask:i ellipsis_mask:i new_axis_mask:i shrink_axis_mask:i offset:b";

/// Without the StableHLO ops, which the runtime hardly has, and the options of ops that regraft does not run.
constexpr Builtin kBuiltins[] = {
    {"ADD", 0, 11, kActivated},
    {"AVERAGE_POOL_2D", 1, 5, kPool},
    {"CONCATENATION", 2, 10, "axis:i fused_activation_function:a"},
    {"CONV_2D", 3, 1, kConv},
    {"DEPTHWISE_CONV_2D", 4, 2, kDepthwise},
    {"DEPTH_TO_SPACE", 5, 94, "block_size:i"},
    {"DEQUANTIZE", 6},
    {"EMBEDDING_LOOKUP", 7},
    {"FLOOR", 8},
    {"FULLY_CONNECTED", 9, 8,
     "fused_activation_function:a weights_format:y keep_num_dims:b asymmetric_quantize_inputs:b"},
    {"HASHTABLE_LOOKUP", 10},
    {"L2_NORMALIZATION", 11, 12, kActivated},
    {"L2_POOL_2D", 12, 5, kPool},
    {"LOCAL_RESPONSE_NORMALIZATION", 13, 13, "radius:i bias:f alpha:f beta:f"},
    {"LOGISTIC", 14},
    {"LSH_PROJECTION", 15},
    {"LSTM", 16, 14, "fused_activation_function:a cell_clip:f proj_clip:f kernel_type:y"},
    {"MAX_POOL_2D", 17, 5, kPool},
    {"MUL", 18, 21, kActivated},
    {"RELU", 19},
    {"RELU_N1_TO_1", 20},
    {"RELU6", 21},
    {"RESHAPE", 22, 17, "new_shape:I"},
    {"RESIZE_BILINEAR", 23, 15, ":_ :_ align_corners:b half_pixel_centers:b"},
    {"RNN", 24, 7, kActivated},
    {"SOFTMAX", 25, 9, "beta:f"},
    {"SPACE_TO_DEPTH", 26, 19, "block_size:i"},
    {"SVDF", 27, 6, "rank:i fused_activation_function:a"},
    {"TANH", 28},
    {"CONCAT_EMBEDDINGS", 29},
    {"SKIP_GRAM", 30},
    {"CALL", 31},
    {"EMBEDDING_LOOKUP_SPARSE", 33},
    {"PAD", 34},
    {"UNIDIRECTIONAL_SEQUENCE_RNN", 35, 31, "time_major:b fused_activation_function:a"},
    {"GATHER", 36, 23, "axis:i batch_dims:i"},
    {"BATCH_TO_SPACE_ND", 37},
    {"SPACE_TO_BATCH_ND", 38},
    {"TRANSPOSE", 39},
    {"MEAN", 40, 27, "keep_dims:b"},
    {"SUB", 41, 28, kActivated},
    {"DIV", 42, 29, kActivated},
    {"SQUEEZE", 43, 30, "squeeze_dims:I"},
    {"UNIDIRECTIONAL_SEQUENCE_LSTM", 44, 71, kLstm},
    {"STRIDED_SLICE", 45, 32, kMasks},
    {"BIDIRECTIONAL_SEQUENCE_RNN", 46, 70, "time_major:b fused_activation_function:a merge_outputs:b"},
    {"EXP", 47},
    {"TOPK_V2", 48},
    {"SPLIT", 49, 35, "num_splits:i"},
    {"LOG_SOFTMAX", 50},
    {"DELEGATE", 51},
    {"BIDIRECTIONAL_SEQUENCE_LSTM", 52, 69,
     "fused_activation_function:a cell_clip:f proj_clip:f merge_outputs:b time_major:b=1"},
    {"CAST", 53},
    {"PRELU", 54},
    {"MAXIMUM", 55},
    {"ARG_MAX", 56, 40, "output_type:t"},
    {"MINIMUM", 57},
    {"LESS", 58},
    {"NEG", 59},
    {"PADV2", 60},
    {"GREATER", 61},
    {"GREATER_EQUAL", 62},
    {"LESS_EQUAL", 63},
    {"SELECT", 64},
    {"SLICE", 65},
    {"SIN", 66},
    {"TRANSPOSE_CONV", 67, 49, "padding:p stride_w:i stride_h:i fused_activation_function:a"},
    {"SPARSE_TO_DENSE", 68},
    {"TILE", 69},
    {"EXPAND_DIMS", 70},
    {"EQUAL", 71},
    {"NOT_EQUAL", 72},
    {"LOG", 73},
    {"SUM", 74, 27, "keep_dims:b"},
    {"SQRT", 75},
    {"RSQRT", 76},
    {"SHAPE", 77, 55, "out_type:t"},
    {"POW", 78},
    {"ARG_MIN", 79, 57, "output_type:t"},
    {"FAKE_QUANT", 80, 58, "min:f max:f num_bits:i narrow_range:b"},
    {"REDUCE_PROD", 81, 27, "keep_dims:b"},
    {"REDUCE_MAX", 82, 27, "keep_dims:b"},
    {"PACK", 83, 59, "values_count:i axis:i"},
    {"LOGICAL_OR", 84},
    {"ONE_HOT", 85, 61, "axis:i"},
    {"LOGICAL_AND", 86},
    {"LOGICAL_NOT", 87},
    {"UNPACK", 88, 64, "num:i axis:i"},
    {"REDUCE_MIN", 89, 27, "keep_dims:b"},
    {"FLOOR_DIV", 90},
    {"REDUCE_ANY", 91, 27, "keep_dims:b"},
    {"SQUARE", 92},
    {"ZEROS_LIKE", 93},
    {"FILL", 94},
    {"FLOOR_MOD", 95},
    {"RANGE", 96},
    {"RESIZE_NEAREST_NEIGHBOR", 97, 74, "align_corners:b half_pixel_centers:b"},
    {"LEAKY_RELU", 98, 75, "alpha:f"},
    {"SQUARED_DIFFERENCE", 99},
    {"MIRROR_PAD", 100, 77, "mode:m"},
    {"ABS", 101},
    {"SPLIT_V", 102, 79, "num_splits:i"},
    {"UNIQUE", 103},
    {"CEIL", 104},
    {"REVERSE_V2", 105},
    {"ADD_N", 106},
    {"GATHER_ND", 107},
    {"COS", 108},
    {"WHERE", 109},
    {"RANK", 110},
    {"ELU", 111},
    {"REVERSE_SEQUENCE", 112, 87, "seq_dim:i batch_dim:i"},
    {"MATRIX_DIAG", 113},
    {"QUANTIZE", 114},
    {"MATRIX_SET_DIAG", 115},
    {"ROUND", 116},
    {"HARD_SWISH", 117},
    {"IF", 118, 92, "then_subgraph_index:i else_subgraph_index:i"},
    {"WHILE", 119, 93, "cond_subgraph_index:i body_subgraph_index:i"},
    {"NON_MAX_SUPPRESSION_V4", 120},
    {"NON_MAX_SUPPRESSION_V5", 121},
    {"SCATTER_ND", 122},
    {"SELECT_V2", 123},
    {"DENSIFY", 124},
    {"SEGMENT_SUM", 125},
    {"BATCH_MATMUL", 126, 101, "adj_x:b adj_y:b"},
    {"CUMSUM", 128, 102, "exclusive:b reverse:b"},
    {"CALL_ONCE", 129, 103, "init_subgraph_index:i"},
    {"BROADCAST_TO", 130},
    {"RFFT2D", 131},
    {"CONV_3D", 132, 106, kConv3d},
    {"IMAG", 133},
    {"REAL", 134},
    {"COMPLEX_ABS", 135},
    {"HASHTABLE", 136},
    {"HASHTABLE_FIND", 137},
    {"HASHTABLE_IMPORT", 138},
    {"HASHTABLE_SIZE", 139},
    {"REDUCE_ALL", 140, 27, "keep_dims:b"},
    {"CONV_3D_TRANSPOSE", 141, 106, kConv3d},
    {"VAR_HANDLE", 142, 111, "container:s shared_name:s"},
    {"READ_VARIABLE", 143},
    {"ASSIGN_VARIABLE", 144},
    {"BROADCAST_ARGS", 145},
    {"RANDOM_STANDARD_NORMAL", 146, 114, "seed:l seed2:l"},
    {"BUCKETIZE", 147, 115, "boundaries:F"},
    {"RANDOM_UNIFORM", 148, 114, "seed:l seed2:l"},
    {"MULTINOMIAL", 149, 114, "seed:l seed2:l"},
    {"GELU", 150, 116, "approximate:b"},
    {"DYNAMIC_UPDATE_SLICE", 151},
    {"RELU_0_TO_1", 152},
    {"UNSORTED_SEGMENT_PROD", 153},
    {"UNSORTED_SEGMENT_MAX", 154},
    {"UNSORTED_SEGMENT_SUM", 155},
    {"ATAN2", 156},
    {"UNSORTED_SEGMENT_MIN", 157},
    {"SIGN", 158},
    {"BITCAST", 159},
    {"BITWISE_XOR", 160},
    {"RIGHT_SHIFT", 161},
    {"DILATE", 203},
    {"REDUCE_WINDOW", 205},
    {"STABLEHLO_COMPOSITE", 206, kSecondUnion + 21, "name:s decomposition_subgraph_index:i"},
};

}  // namespace

DType dtype_of_code(int code) { return code >= 0 && code < std::ssize(kDtypes) ? kDtypes[code] : DType::unknown; }

int8_t code_of(DType dtype) {
  const DType* found = std::ranges::find(kDtypes, dtype);
  if (found == std::end(kDtypes) || dtype == DType::unknown) unsupported("TFLite has no tensors of {}", dtype);
  return static_cast<int8_t>(found - kDtypes);
}

std::span<const std::string_view> OptionField::words() const {
  static constexpr std::string_view kPaddings[] = {"SAME", "VALID"};
  static constexpr std::string_view kActivations[] = {"NONE", "RELU", "RELU_N1_TO_1", "RELU6", "TANH", "SIGN_BIT"};
  static constexpr std::string_view kMirrorModes[] = {"REFLECT", "SYMMETRIC"};
  if (kind == Kind::padding) return kPaddings;
  if (kind == Kind::activation) return kActivations;
  if (kind == Kind::mirror_mode) return kMirrorModes;
  return {};
}

std::vector<OptionField> Builtin::fields() const {
  std::vector<OptionField> slots;
  for (const std::string_view field : split_words(layout)) {
    const size_t colon = field.find(':');
    slots.push_back({std::string(field.substr(0, colon)), static_cast<OptionField::Kind>(field[colon + 1]),
                     field.ends_with("=1") ? 1 : 0});
  }
  return slots;
}

const Builtin* find_builtin(int code) {
  const Builtin* found = std::ranges::find(kBuiltins, code, &Builtin::code);
  return found == std::end(kBuiltins) ? nullptr : found;
}

const Builtin* find_builtin(std::string_view name) {
  const Builtin* found = std::ranges::find(kBuiltins, name, &Builtin::name);
  return found == std::end(kBuiltins) ? nullptr : found;
}

}  // namespace regraft::tflite
