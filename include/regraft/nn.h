#pragma once

#include "regraft/ops.h"
