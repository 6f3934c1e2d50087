#pragma once

#include "regraft/array.h"
#include "regraft/error.h"
#include "regraft/graph.h"
#include "regraft/ops.h"
#include "regraft/tensor.h"
