// Threads as fibers under a seeded schedule, the barriers between them, and failures.
#include <dlfcn.h>
#include <execinfo.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <csetjmp>
#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <numeric>
#include <random>
#include <string>
#include <utility>

#include "machine.h"

namespace emulator {
namespace {

struct Fiber { jmp_buf start, resume; };

std::deque<Fiber> fibers;
std::vector<Thread> threads;
std::vector<Warp> warps;
Rendezvous whole_cluster;
int live_threads;
Warp* next_warp;
std::minstd_rand dice;

jmp_buf scheduler, escape;
std::string failure;
bool reporting_deadlock;

// Unlike swapcontext, these make no system call.
[[gnu::noinline]] void jump(jmp_buf from, jmp_buf to) {
    if (!_setjmp(from)) _longjmp(to, 1);
}

Fiber& fiber_of(Thread& thread) { return fibers[&thread - threads.data()]; }

template <typename... Values> void report(const char* format, Values... values) {
    char text[512];
    snprintf(text, sizeof text, format, values...);
    failure += text;
}

// The kernel's frames, as offsets that device.py turns into source lines.
void report_position() {
    void* frames[64];
    Dl_info kernel, frame;
    dladdr((void*)launch.run_thread, &kernel);
    for (int i = 0, count = backtrace(frames, 64); i < count; ++i)
        if (dladdr(frames[i], &frame) && frame.dli_fbase == kernel.dli_fbase)
            report(" @%#lx", (char*)frames[i] - (char*)kernel.dli_fbase - 1);
}

void suspend(const char* what, u32 first = 0, u32 second = 0) {
    self->waiting_for = what, self->waiting_on[0] = first, self->waiting_on[1] = second;
    jump(fiber_of(*self).resume, scheduler);
    if (reporting_deadlock) report_position(), _longjmp(scheduler, 1);
}

void open_if_complete(Rendezvous& meeting, int expected) {
    if (meeting.arrived && meeting.arrived >= expected) meeting.arrived = 0, wake(meeting.waiters);
}

// Everyone sleeps, the last to come too, so that the lanes of a warp leave together.
void meet(Rendezvous& meeting, int expected, const char* what, u32 id = 0) {
    meeting.waiters.push_back(self), ++meeting.arrived;
    open_if_complete(meeting, expected);
    suspend(what, id, expected);
}

void exit_thread() {
    Block& block = *self->block;
    if (!self->stores.empty()) fail("exits before its TMA stores have read their shared memory");
    if (!self->warp->products.empty()) fail("exits with a wgmma that was never waited for");
    self->waiting_for = nullptr;
    open_if_complete(block.everyone, --block.live);
    open_if_complete(whole_cluster, --live_threads);
    if (!block.live && std::ranges::count(transfers, &block, &Transfer::block))
        fail("the block exits while a copy into its shared memory is in flight");
}

// Fibers outlive launches. Each new thread enters at `start`, whatever became of the last.
void fiber_main() {
    if (_setjmp(fibers.back().start)) launch.run_thread(launch.parameters), exit_thread();
    _longjmp(scheduler, 1);
}

void add_fiber() {
    constexpr size_t STACK_BYTES = 256 << 10, GUARD_BYTES = 64 << 10;
    char* stack = (char*)mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(stack, GUARD_BYTES, PROT_NONE);
    ucontext_t context;
    getcontext(&context);
    // Staggered, or the tops of all stacks would share a few cache sets.
    context.uc_stack = {.ss_sp = stack, .ss_flags = 0, .ss_size = STACK_BYTES - fibers.size() % 256 * 192};
    makecontext(&context, fiber_main, 0);
    fibers.emplace_back();
    if (!_setjmp(scheduler)) setcontext(&context);
}

void start_cluster(int first_block) {
    const int registers = lesser(256, 65536 / (launch.threads * launch.resident_blocks) / 8 * 8);
    live_threads = launch.cluster * launch.threads, whole_cluster = {}, next_warp = nullptr;
    transfers.clear(), threads.clear(), warps.clear();
    blocks.assign(launch.cluster, {}), threads.resize(live_threads), warps.resize(live_threads / 32);
    for (int rank = 0; rank < launch.cluster; ++rank) {
        Block& block = blocks[rank];
        block.index = first_block + rank, block.rank = rank, block.live = launch.threads;
        block.memory.assign(SHARED_START + launch.shared_bytes, 0xFF);  // NaN in every type
        block.chunks.resize(block.memory.size() / CHUNK_BYTES + 1);
    }
    for (int i = 0; i < live_threads; ++i) {
        if (i == int(fibers.size())) add_fiber();
        memcpy(fibers[i].resume, fibers[i].start, sizeof(jmp_buf));
        threads[i] = {i % launch.threads, &warps[i / 32], &blocks[i / launch.threads], registers};
        warps[i / 32].lanes = &threads[i / 32 * 32];
    }
}

[[noreturn]] void report_deadlock() {
    failure = "deadlock", reporting_deadlock = true;
    const auto alike = [](Thread& x, Thread& y) {
        return x.block == y.block && x.waiting_for == y.waiting_for && std::ranges::equal(x.waiting_on, y.waiting_on);
    };
    for (size_t first = 0, last = 0; first < threads.size(); first = ++last) {
        self = &threads[first];
        while (last + 1 < threads.size() && alike(*self, threads[last + 1])) ++last;
        report("\n  block %d, threads %d-%d: ", self->block->index, self->index, threads[last].index);
        report(self->waiting_for ? self->waiting_for : "exited", self->waiting_on[0], self->waiting_on[1]);
        for (auto& [offset, barrier] : self->block->barriers)
            if (std::ranges::count(barrier.waiters, self))
                report(" (missing: %d of %d arrivals, %d bytes)", barrier.missing, barrier.arrivals, barrier.bytes);
        if (self->waiting_for) jump(scheduler, fiber_of(*self).resume);
    }
    _longjmp(escape, 1);
}

// Lands one transfer that a thread waits for, in no particular order.
bool land_one() {
    for (size_t i = 0, first = dice(); i < transfers.size(); ++i) {
        Transfer& transfer = transfers[(first + i) % transfers.size()];
        if (transfer.barrier->waiters.empty()) continue;
        transfer.land();
        std::swap(transfer, transfers.back()), transfers.pop_back();
        return true;
    }
    return false;
}

// Mostly the warp that ran or was woken last, so that one runs far ahead of the others.
Warp* choose_warp() {
    if (next_warp && next_warp->ready && dice() % 16) return next_warp;
    for (size_t i = 0, first = dice(); i < warps.size(); ++i)
        if (Warp& warp = warps[(first + i) % warps.size()]; warp.ready) return &warp;
    return nullptr;
}

void run_cluster() {
    while (live_threads) {
        self = nullptr;
        if (dice() % 16 == 0) land_one();
        Warp* warp = next_warp = choose_warp();
        if (!warp && !land_one()) report_deadlock();
        if (!warp) continue;
        const u32 ready = std::exchange(warp->ready, 0), order = dice() % 32;
        for (u32 i = 0; i < 32; ++i)
            if (ready >> (i ^ order) & 1) self = &warp->lanes[i ^ order], jump(scheduler, fiber_of(*self).resume);
    }
}

void on_signal(int number) {
    fail(number == SIGSEGV ? "a wild pointer, or a stack overflow"
                           : "an array index out of range, a signed overflow, a shift too far or a division by zero");
}

Rendezvous& named_barrier(int id, int count) {
    if (id < 0 || id > 15 || count <= 0 || count % 32) fail("named barrier %d for %d threads is illegal", id, count);
    Rendezvous& meeting = self->block->named[id];
    if (id == 0 && self->block->everyone.arrived) fail("named barrier 0 is in use by sync_block()");
    if (meeting.arrived && meeting.expected != count)
        fail("named barrier %d is in use for %d threads, not %d", id, meeting.expected, count);
    meeting.expected = count;
    return meeting;
}

}  // namespace

void fail(const char* format, ...) {
    char text[400];
    va_list values;
    va_start(values, format), vsnprintf(text, sizeof text, format, values), va_end(values);
    if (self) report("block %d, thread %d: ", self->block->index, self->index);
    failure += text;
    report_position();
    _longjmp(escape, 1);
}

void sleep_among(std::vector<Thread*>& waiters, const char* what, u32 first, u32 second) {
    waiters.push_back(self);
    suspend(what, first, second);
}

void wake(std::vector<Thread*>& waiters) {
    if (!waiters.empty()) next_warp = waiters[dice() % waiters.size()]->warp;
    for (Thread* thread : waiters) thread->warp->ready |= 1u << thread->lane();
    waiters.clear();
}

void yield() {
    self->warp->ready |= 1u << self->lane();
    suspend("running");
}

const u64* gather(const char* instruction, u64 value) {
    Warp& warp = *self->warp;
    if (warp.arrived && warp.instruction != instruction && strcmp(warp.instruction, instruction))
        fail("is at %s while other lanes of its warp are at %s", instruction, warp.instruction);
    u64* values = warp.values[warp.round];
    warp.instruction = instruction, values[self->lane()] = value;
    if (++warp.arrived == 32) warp.arrived = 0, warp.round ^= 1, warp.ready = ~0u;
    suspend("waiting for the rest of the warp");
    return values;
}

void set_registers(int count) {
    Block& block = *self->block;
    if (count < 24 || count > 256 || count % 8) fail("setmaxnreg cannot set %d registers", count);
    while (block.free_registers < count - self->registers)
        sleep_among(block.register_pool.waiters, "waiting to grow from %u to %u registers", self->registers, count);
    block.free_registers -= count - std::exchange(self->registers, count);
    wake(block.register_pool.waiters);
}

// Returns what went wrong, or null. Clusters run one after another, in a shuffled order.
extern "C" const char* run_launch(const Launch* given) {
    constexpr int SIGNALS[] = {SIGSEGV, SIGFPE, SIGILL, SIGTRAP};
    static char signal_stack[1 << 16];
    static stack_t our_stack = {.ss_sp = signal_stack, .ss_flags = 0, .ss_size = sizeof signal_stack}, their_stack;
    static struct sigaction ours, theirs[std::size(SIGNALS)];
    ours.sa_handler = on_signal, ours.sa_flags = SA_ONSTACK | SA_NODEFER;
    sigaltstack(&our_stack, &their_stack);
    for (size_t i = 0; i < std::size(SIGNALS); ++i) sigaction(SIGNALS[i], &ours, &theirs[i]);

    launch = *given, failure.clear(), reporting_deadlock = false;
    dice.seed(std::mt19937(launch.seed)());
    std::vector<int> order(launch.blocks / launch.cluster);
    std::iota(order.begin(), order.end(), 0), std::ranges::shuffle(order, dice);
    if (!_setjmp(escape))
        for (int cluster : order) start_cluster(cluster * launch.cluster), run_cluster();

    for (size_t i = 0; i < std::size(SIGNALS); ++i) sigaction(SIGNALS[i], &theirs[i], nullptr);
    sigaltstack(&their_stack, nullptr);
    return failure.empty() ? nullptr : failure.c_str();
}

}  // namespace emulator

using namespace emulator;

int thread_index() { return self->index; }
int block_index() { return self->block->index; }
int block_count() { return launch.blocks; }

u32 ballot(bool vote) {
    const u64* votes = gather("ballot", u64(vote) << self->lane());
    return std::accumulate(votes, votes + 32, 0u);
}

void sync_block() { meet(self->block->everyone, self->block->live, "waiting in sync_block()"); }
void sync_cluster() { meet(whole_cluster, live_threads, "waiting in sync_cluster()"); }

void named_sync(int id, int count) {
    meet(named_barrier(id, count), count, "waiting at named barrier %u for %u threads", id);
}

void named_arrive(int id, int count) {
    gather("named_arrive");
    Rendezvous& meeting = named_barrier(id, count);
    ++meeting.arrived;
    open_if_complete(meeting, count);
    yield();
}
