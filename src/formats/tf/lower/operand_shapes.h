#pragma once

#include "formats/operand_shapes.h"

namespace regraft::tf {

inline constexpr ops::OperandShapes kOperandShapes[] = {
    {"ApproximateEqual", "*,*"},
    {"BatchMatMul", "*__,*__"},
    {"BlockLSTM", ",_b_,bc,bc"},
    {"BlockLSTMV2", ",_b_,bc,bc"},
    {"ClipByValue", "*,*,*"},
    {"CombinedNonMaxSuppression", "bn__,bn_"},
    {"CropAndResize", ",n_,n"},
    {"Cross", "*,*"},
    {"Dilation2D", "___c,__c"},
    {"EluGrad", "*,*"},
    {"FakeQuantWithMinMaxVarsPerChannel", "~c,c,c"},
    {"FusedBatchNorm", ",c,c"},
    {"FusedBatchNormV2", ",c,c"},
    {"FusedBatchNormV3", ",c,c"},
    {"GRUBlockCell", "b_,bc,_r,_c,r,c"},
    {"InvGrad", "*,*"},
    {"LSTMBlockCell", "b_,bc,bc"},
    {"LeakyReluGrad", "*,*"},
    {"MatrixSetDiag", "*__,*_"},
    {"MatrixSetDiagV2", "*__,*_"},
    {"MatrixSetDiagV3", "*__,*_"},
    {"ReciprocalGrad", "*,*"},
    {"Relu6Grad", "*,*"},
    {"ReluGrad", "*,*"},
    {"RsqrtGrad", "*,*"},
    {"Select", ",*,*"},
    {"SeluGrad", "*,*"},
    {"SigmoidGrad", "*,*"},
    {"SoftplusGrad", "*,*"},
    {"SoftsignGrad", "*,*"},
    {"SparseFillEmptyRows", "nr,n,r"},
    {"SparseReshape", "_r,r"},
    {"SparseTensorDenseMatMul", "n_,n"},
    {"SqrtGrad", "*,*"},
    {"TanhGrad", "*,*"},
};

}  // namespace regraft::tf
