// Where several splits share a block of keys, they pass on their dK and dV through the workspace.
#pragma once
#include "types.cuh"

// One of the `count` splits of a block of keys, whose shares lie together.
struct Split { int index, count, share; };

// One split's float32 dK and dV, in the order of the consumers' registers: four of each thread at a time.
struct Share { Float4 words[SHARE_BYTES / 16]; };

// Tells backward_join.cu where a share belongs. That of a share which no split wrote is all zeros.
struct alignas(16) Label {
    Split split;
    int keys, batch, key_row, kv_head;
};
