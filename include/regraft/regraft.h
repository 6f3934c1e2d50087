#pragma once

#include "regraft/array.h"
#include "regraft/custom.h"
#include "regraft/diff.h"
#include "regraft/error.h"
#include "regraft/graph.h"
#include "regraft/limits.h"
#include "regraft/nn.h"
#include "regraft/ops.h"
#include "regraft/tensor.h"
#include "regraft/train.h"
