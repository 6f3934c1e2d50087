#pragma once

// The whole builder, for lowerings.
#include "core/activation.h"
#include "core/control_flow.h"
#include "core/convolution.h"
#include "core/elementwise.h"
#include "core/indexing.h"
#include "core/list.h"
#include "core/matmul.h"
#include "core/pooling.h"
#include "core/recurrent.h"
#include "core/reduction.h"
#include "core/resize.h"
#include "core/sampling.h"
#include "core/shape.h"
#include "core/slicing.h"
#include "core/state.h"
