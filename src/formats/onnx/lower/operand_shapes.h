#pragma once

#include "formats/operand_shapes.h"

namespace regraft::onnx {

/// Outside the standard domain, an op is `domain.Op`.
inline constexpr ops::OperandShapes kOperandShapes[] = {
    {"Attention", "b_q_|bq_,bhk_|bk_,bhk_|bk_,q?_|_q?_|b?_q?_,bhp_,bhp_,b"},
    {"BatchNormalization", "_c~,c,c,c,c"},
    {"CausalConvWithState", "bc_,c__,c,bc_"},
    {"Conv", ",m~,m"},
    {"DeformConv", "n~,m~,n_*,m,n_*"},
    {"GRU", ",d__,d__,d_"},
    {"InstanceNormalization", "_c~,c,c"},
    {"LSTM", ",d__,d__,d_,,*,*,d_"},
    {"LayerNormalization", "*,^,^"},
    {"LinearAttention", "bs_,bs_,bs_,b~,bs_,bs_"},
    {"NonMaxSuppression", "bn_,b_n"},
    {"RMSNormalization", "*,^"},
    {"RNN", ",d__,d__,d_"},
    {"RotaryEmbedding", "b_s_|bs_,bsr|mr,bsr|mr,bs"},
    {"TensorScatter", "b~w,b~w,b"},
    {"ai.onnx.preview.FlexAttention", "b~,bhk_,bhk_"},
    {"com.microsoft.Attention", "b~,,,b_|b__,_b~,b?~"},
    {"com.microsoft.EmbedLayerNormalization", "bs,bs,,,,,,bs,b?s"},
    {"com.microsoft.GroupQueryAttention", "bs_,bs_,bs_,b~,b~,b|b_,,,,b_,b?~"},
    {"com.microsoft.MultiHeadAttention", "b~,b~,b~,,b_|b__,b?~,b~,b~"},
    {"com.microsoft.QAttention", "b~,,,,,b_|b__,,,_b~"},
    {"com.microsoft.RotaryEmbedding", "b~,b_,mr,mr"},
    {"com.microsoft.SkipLayerNormalization", "*,^,^,^,^"},
    {"com.microsoft.SkipSimplifiedLayerNormalization", "*,^,^,^"},
};

}  // namespace regraft::onnx
