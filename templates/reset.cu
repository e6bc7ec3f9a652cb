// Clears the counter from which the next kernel's blocks draw their tiles.
#include "ptx.cuh"

struct Params { u32* counter; };

KERNEL(Params, params) {
    let_next_kernel_start();
    wait_for_previous_kernel();
    if (thread_index() == 0) store_global(params.counter, 0u);
}
