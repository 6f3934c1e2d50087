#pragma once

// The whole builder, for lowerings.
#include "nn/recurrent.h"
#include "nn/resize.h"
#include "nn/sampling.h"
#include "ops/all.h"
