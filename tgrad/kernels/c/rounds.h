// Runs a loop whose body is ordinary kernels. Each tile takes one block of rows through all the rounds.
// The first argument is a table that rounds.py writes, and the second is the number of threads.

enum { FIXED, FIRST, LAST, ROUND, CARRY, NEXT_CARRY, SLOT, NEXT_SLOT, DONE, REMAINING };  // `Role` in loop.py
enum { ROUNDS_AHEAD = 2 };

// Fields that end in _at are positions among the arguments. Offsets and strides count bytes.
struct binding { i64 role, tensor_at, offset_at, step_at, prefetched, strides_at[]; };
struct stage { i64 entry, first_message, count, sources[]; };  // a source below 0 is the binding ~source
struct loop { i64 segment, reverse, length_at, bindings, replay_stages, main_stages, rank, grid_at[]; };

struct block { const argument *args; const struct loop *loop; const struct binding **bindings; char **starts; i64 threads; };

INLINE i64 slot_of(i64 r, i64 segment) { return r % segment ? r % segment : segment + r / segment; }

// One round of `count` stages. `ahead` is 1 if the next round will be the one after it in the main order, or else -1.
OUTLINE i64 run_round(const struct block *block, const struct stage *stage, i64 count, i64 done, i64 ahead) {
    const struct loop *loop = block->loop;
    const i64 remaining = block->args[loop->length_at].i - 1 - done, way = loop->reverse ? -ahead : ahead;
    i32 counters[] = {done, remaining};
    i64 index[] = {0, 0, 0, loop->reverse ? remaining : done, done & 1, ~done & 1, 0, 0};
    if (loop->replay_stages) index[SLOT] = slot_of(remaining, loop->segment), index[NEXT_SLOT] = slot_of(remaining + 1, loop->segment);
    for (; count; count--, stage = (const struct stage *)(stage->sources + stage->count)) {
        argument own[1 + stage->count];
        own[0].i = block->threads;
        for (i64 k = 0; k < stage->count; k++) {
            const i64 source = stage->sources[k];
            if (source >= 0) {
                own[1 + k] = block->args[source];
                continue;
            }
            const struct binding *binding = block->bindings[~source];
            const i64 step = block->args[binding->step_at].i;
            char *at = binding->role >= DONE ? (char *)&counters[binding->role - DONE] : block->starts[~source] + index[binding->role] * step;
            for (i64 line = 0; line < binding->prefetched; line += 64) __builtin_prefetch(at + ROUNDS_AHEAD * way * step + line);
            own[1 + k].p = at;
        }
        const i64 status = ((entry_point)stage->entry)(own);
        if (RARELY(status)) return status < 0 ? status : stage->first_message + status;
    }
    return 0;
}

INLINE i64 block_count(const argument *args) {
    const struct loop *loop = args[0].p;
    i64 count = 1;
    for (i64 axis = 0; axis < loop->rank; axis++) count *= args[loop->grid_at[axis]].i;
    return count;
}

OUTLINE i64 run_block(const argument *args, i64 tile, void *scratch) {
    const struct loop *loop = args[0].p;
    const struct binding *bindings[loop->bindings], *binding = (const struct binding *)(loop->grid_at + loop->rank);
    char *starts[loop->bindings];
    for (i64 k = 0; k < loop->bindings; k++, binding = (const struct binding *)(binding->strides_at + loop->rank)) {
        bindings[k] = binding, starts[k] = (char *)args[binding->tensor_at].p + args[binding->offset_at].i;
        for (i64 axis = loop->rank - 1, rest = tile; axis >= 0; rest /= args[loop->grid_at[axis--]].i)
            starts[k] += rest % args[loop->grid_at[axis]].i * args[binding->strides_at[axis]].i;
    }
    const struct block block = {args, loop, bindings, starts, block_count(args) > 1 ? 1 : args[1].i};
    const struct stage *replay = (const struct stage *)binding, *main = replay;
    for (i64 k = 0; k < loop->replay_stages; k++) main = (const struct stage *)(main->sources + main->count);
    const i64 length = args[loop->length_at].i, size = loop->replay_stages ? loop->segment : length, last = (length - 1) / size;
    i64 status = 0;
    for (i64 turn = -last; turn <= last; turn++) {  // segments up to the last, and down again
        const i64 start = (last - (turn < 0 ? -turn : turn)) * size, end = smaller(start + size, length);
        for (i64 r = start; r < end - (turn >= 0) && loop->replay_stages && !status; r++)
            status = run_round(&block, replay, loop->replay_stages, length - 1 - r, -1);
        for (i64 r = end - 1; r >= start && turn >= 0 && !status; r--)
            status = run_round(&block, main, loop->main_stages, length - 1 - r, 1);
    }
    return status;
}

i64 run_loop(const argument *args) {
    struct tiles blocks = {run_block, args, block_count(args), 0};
    parallel(smaller(args[1].i, blocks.count), take_tiles, &blocks);
    return blocks.status;
}
