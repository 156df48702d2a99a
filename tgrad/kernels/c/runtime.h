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
