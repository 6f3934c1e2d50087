#pragma once

// Every primitive op.
#include "ops/activation.h"
#include "ops/complex.h"
#include "ops/control_flow.h"
#include "ops/convolution.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/list.h"
#include "ops/matmul.h"
#include "ops/pooling.h"
#include "ops/reduction.h"
#include "ops/shape.h"
#include "ops/slicing.h"
#include "ops/state.h"
