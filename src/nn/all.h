#pragma once

// The whole builder, for lowerings.
#include "nn/attention.h"
#include "nn/convolution.h"
#include "nn/normalization.h"
#include "nn/recurrent.h"
#include "nn/resize.h"
#include "nn/sampling.h"
#include "ops/all.h"
#include "ops/arrays.h"
#include "ops/operands.h"
#include "ops/surrogate.h"
