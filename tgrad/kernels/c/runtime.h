// The ways in from Python and out to torch's threads. toolchain.py fills in the addresses, so that a library needs
// neither Python's headers nor an OpenMP runtime of its own.

typedef union { void *p; i64 i; f64 f; } argument;
typedef i64 (*entry_point)(const argument *args);
typedef void (*thread_body)(void *args, int thread, int threads);

// Field for field the same as _Host in toolchain.py.
struct host {
    void (*GOMP_parallel)(void (*member)(void *), void *data, unsigned team_size, unsigned flags);
    int (*omp_get_thread_num)(void);
    int (*omp_get_num_threads)(void);
    u64 (*PyLong_AsUnsignedLongLongMask)(void *object);
    void *(*PyLong_FromLongLong)(i64 value);
    f64 (*PyFloat_AsDouble)(void *object);
    void *(*PyErr_Occurred)(void);
    void *(*PyEval_SaveThread)(void);
    void (*PyEval_RestoreThread)(void *state);
    void *float_type;
    i64 type_offset;  // Where an object keeps its type.
};
const struct host *tgrad_host;

// A METH_FASTCALL function whose `self` is the address of an entry point.
void *tgrad_call(void *self, void *const *objects, i64 count) {
    const struct host *host = tgrad_host;
    argument args[count + 1];
    for (i64 k = 0; k < count; k++) {
        if (*(void **)((char *)objects[k] + host->type_offset) == host->float_type)
            args[k].f = host->PyFloat_AsDouble(objects[k]);
        else if ((args[k].i = host->PyLong_AsUnsignedLongLongMask(objects[k])) == -1 && host->PyErr_Occurred())
            return 0;
    }
    entry_point entry = (entry_point)host->PyLong_AsUnsignedLongLongMask(self);
    void *state = host->PyEval_SaveThread();
    i64 result = entry(args);
    host->PyEval_RestoreThread(state);
    return host->PyLong_FromLongLong(result);
}

struct job { thread_body body; void *args; int threads; };

// The team may be larger or smaller than the job asked for. Each share still runs exactly once.
OUTLINE void run_shares(void *data) {
    const struct job *job = data;
    int team_size = tgrad_host->omp_get_num_threads();
    for (int share = tgrad_host->omp_get_thread_num(); share < job->threads; share += team_size)
        job->body(job->args, share, job->threads);
}

// Runs body(args, thread, threads) for each thread in 0..threads-1 and waits. Bodies must not wait for each other.
OUTLINE void parallel(int threads, thread_body body, void *args) {
    if (threads > 1 && tgrad_host && tgrad_host->GOMP_parallel) {
        // Size 0 is torch's whole team. libgomp ends the threads that a smaller team leaves out.
        tgrad_host->GOMP_parallel(run_shares, &(struct job){body, args, threads}, 0, 0);
        return;
    }
    for (int share = 0; share < threads; share++) body(args, share, threads);
}

void *aligned_alloc(__SIZE_TYPE__ alignment, __SIZE_TYPE__ bytes), free(void *memory);

// Runs one tile of a kernel. Returns 0, or the number of a requirement that failed.
typedef i64 (*tile_body)(const argument *args, i64 tile, void *scratch);
struct tiles { tile_body body; const argument *args; i64 count, scratch_bytes, next, status; };

// Whichever thread is free takes the next tile. A tile's result does not depend on the thread that runs it.
OUTLINE void take_tiles(void *data, int thread, int threads) {
    struct tiles *tiles = data;
    void *scratch = tiles->scratch_bytes ? aligned_alloc(128, tiles->scratch_bytes) : 0;
    i64 tile, status = tiles->scratch_bytes && !scratch ? -1 : 0;
    while (!status && (tile = __atomic_fetch_add(&tiles->next, 1, __ATOMIC_RELAXED)) < tiles->count)
        status = tiles->body(tiles->args, tile, scratch);
    if (status) __atomic_store_n(&tiles->status, status, __ATOMIC_RELAXED);
    free(scratch);
}

// The first argument is the number of threads. Returns what a failed tile did, -1 if memory ran out, or else 0.
INLINE i64 run_tiles(tile_body body, const argument *args, i64 count, i64 scratch_bytes) {
    struct tiles tiles = {body, args, count, scratch_bytes};
    parallel(smaller(args[0].i, count), take_tiles, &tiles);
    return tiles.status;
}

// A batch of independent kernels, each on one thread. The first argument is a table, and the second is the number of
// threads. The table has the number of members, where each one's row starts, and then the rows: an entry point, a
// count, and that many positions among the arguments.
OUTLINE i64 run_member(const argument *args, i64 member, void *scratch) {
    const i64 *table = args[0].p, *row = table + table[1 + member];
    argument own[1 + row[1]];
    own[0].i = 1;
    for (i64 k = 0; k < row[1]; k++) own[1 + k] = args[row[2 + k]];
    return ((entry_point)row[0])(own);
}

INLINE i64 run_batch(const argument *args) {
    struct tiles members = {run_member, args, *(const i64 *)args[0].p, 0};
    parallel(smaller(args[1].i, members.count), take_tiles, &members);
    return members.status;
}

// A fresh output takes a page fault for every 4 KiB, which costs more than most kernels. NumPy gives the same advice.
INLINE void use_huge_pages(void *output, i64 bytes) {
#ifdef __linux__
    int madvise(void *start, __SIZE_TYPE__ bytes, int advice);
    const u64 page = 2 << 20, start = ((u64)output + page - 1) & -page, end = ((u64)output + bytes) & -page;
    if (start < end) madvise((void *)start, end - start, 14);  // MADV_HUGEPAGE
#endif
}
