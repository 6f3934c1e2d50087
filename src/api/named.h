#pragma once

#include "regraft/named.h"
