// The part of x along K that a tile is filled from. From `end` on, the tile holds zeros.
#pragma once
#include "ptx.cuh"

struct alignas(8) Range { int begin, end; };
