// The parameters of the kernels that append to a cache, decode from it and merge the pieces.
#pragma once
#include "attention/pages.cuh"
#include "attention/softmax.cuh"

struct Batch {
    int sequences, q_rows;  // rows of one batch entry, or of the whole of a packed tensor
    int heads, kv_heads;
    int longest;            // sequences with more queries are the forward kernel's
    int tiles, teams;       // see decode_schedule.cuh
    u32 tiles_inverse, teams_inverse;
};

struct Params {
    const char* q;
    char *k, *v, *out;
    float* lse;  // may be null, like all that follow
    char* scratch;
    const void* sinks;
    const char *k_scale, *v_scale, *new_k, *new_v;
    const int* q_offsets;
    CacheTables cache;
    Strides q_strides, k_strides, v_strides, out_strides;
    Strides k_scale_strides, v_scale_strides, new_k_strides, new_v_strides;
    Band band;
    Paging paging;
    CacheRows k_rows, v_rows;
    Batch batch;
    Scaling scaling;
};
