// Template, for one float type: c = a @ b + bias, at any strides. products.py cuts c into tiles and passes the
// arguments. A tile copies a block of b into panels that fit the second cache, and runs ROWS rows of a along them.

enum { ROWS = 6, DEPTH = 256, COPIED_ROWS = 96, MOST_VECTORS = TILE_VECTORS_$V };

struct matrix { $S *at; i64 down, across; };

INLINE struct matrix from(struct matrix m, i64 row, i64 column) {
    return (struct matrix){m.at ? m.at + row * m.down + column * m.across : 0, m.down, m.across};
}

// The first n elements at this stride, then zeros.
INLINE $V load_some(const $S *p, i64 stride, i64 n) {
    if (stride == 1 && n >= $L) return load_$V(p);
    $V v = {0};
    for (i64 i = 0; i < smaller(n, $L); i++) v[i] = p[i * stride];
    return v;
}

// Copies `depth` rows of m, in panels of `vectors` vectors a row. The last panel is filled up with zeros.
OUTLINE void pack($V *to, struct matrix m, i64 depth, i64 columns, i64 vectors) {
    for (i64 j = 0; j < columns; j += vectors * $L, to += depth * vectors) {
        i64 k = 0;
        if (m.down == 1 && j + vectors * $L <= columns) {
            k = depth - depth % $L;
            for (i64 v = 0; v < vectors; v++) {
                for (i64 row = 0; row < k; row += $L) {
                    $V square[$L];
#pragma GCC unroll 16
                    for (int i = 0; i < $L; i++) {
                        prefetch(from(m, row, j + (v + 1) * $L + i).at, 1);
                        square[i] = load_$V(from(m, row, j + v * $L + i).at);
                    }
                    transpose_$V(square);
#pragma GCC unroll 16
                    for (int i = 0; i < $L; i++) to[(row + i) * vectors + v] = square[i];
                }
            }
        }
        for (; k < depth; k++) {
            for (i64 v = 0; v < vectors; v++) {
                prefetch(from(m, k + 16, j + v * $L).at, 1);
                to[k * vectors + v] = load_some(from(m, k, j + v * $L).at, m.across, columns - j - v * $L);
            }
        }
    }
}

// A block of c that lives in registers. Rows past the last repeat it, and are dropped.
INLINE void block(struct matrix c, struct matrix a, const $V *b, struct matrix added, i64 rows, i64 columns, i64 depth,
                  const int vectors) {
    $V sums[ROWS][4];
    i64 starts[ROWS];
#pragma GCC unroll 6
    for (int i = 0; i < ROWS; i++) {
        starts[i] = smaller(i, rows - 1) * a.down;
        prefetch(from(c, i, 0).at, vectors * $B);
    }
    register_tile_$V(sums, ROWS, vectors, a.at, starts, a.across, b, vectors, depth);
    const int is_plain = columns >= vectors * $L && (!added.at || added.across == 1);
    $S spare[ROWS][MOST_VECTORS * $L];
#pragma GCC unroll 6
    for (int i = 0; i < ROWS; i++) {
        const int is_direct = is_plain && i < rows;
        $S *to = is_direct ? from(c, i, 0).at : spare[i];
        if (is_direct && added.at) {
#pragma GCC unroll 4
            for (int v = 0; v < vectors; v++) sums[i][v] += load_$V(from(added, i, 0).at + v * $L);
        }
#pragma GCC unroll 4
        for (int v = 0; v < vectors; v++) store_$V(to + v * $L, sums[i][v]);
    }
    for (i64 i = 0; i < smaller(rows, ROWS) && !is_plain; i++)
        for (i64 j = 0; j < smaller(columns, vectors * $L); j++)
            *from(c, i, j).at = spare[i][j] + (added.at ? *from(added, i, j).at : 0);
}

OUTLINE void strip(struct matrix c, struct matrix a, const $V *b, struct matrix added, i64 rows, i64 columns, i64 depth,
                   i64 vectors) {
    for (i64 j = 0; j < columns; j += vectors * $L, b += depth * vectors) {
        if (vectors == MOST_VECTORS) block(from(c, 0, j), a, b, from(added, 0, j), rows, columns - j, depth, MOST_VECTORS);
        else block(from(c, 0, j), a, b, from(added, 0, j), rows, columns - j, depth, MOST_VECTORS / 2);
    }
}

// Each operand is an address and the strides of its batch, rows and columns.
enum { A = 1, B = 5, BIAS = 9, C = 13, BATCH = 17, SIZES = 18, TILE = 21 };

INLINE struct matrix operand(const argument *args, i64 member) {
    return (struct matrix){args[0].p ? ($S *)args[0].p + member * args[1].i : 0, args[2].i, args[3].i};
}

INLINE i64 pieces(const argument *args, int axis) { return (args[SIZES + axis].i - 1) / args[TILE + axis].i + 1; }

// Sizes go rows, columns, depth. If the depth is cut too, c has one matrix for each piece.
static i64 multiply_tile(const argument *args, i64 tile, void *scratch) {
    i64 first[3], count[3];
    for (int axis = 0; axis < 3; tile /= pieces(args, axis++)) {
        first[axis] = tile % pieces(args, axis) * args[TILE + axis].i;
        count[axis] = smaller(args[TILE + axis].i, args[SIZES + axis].i - first[axis]);
    }
    const i64 piece = tile * pieces(args, 2) + first[2] / args[TILE + 2].i;
    const struct matrix a = from(operand(args + A, tile), first[0], first[2]);
    const struct matrix b = from(operand(args + B, tile), first[2], first[1]);
    const struct matrix c = from(operand(args + C, piece), first[0], first[1]);
    const struct matrix bias = from(operand(args + BIAS, tile), first[0], first[1]);
    const i64 vectors = 2 * count[1] > MOST_VECTORS * $L ? MOST_VECTORS : MOST_VECTORS / 2;
    $V *copied = scratch, *panels = copied + DEPTH * COPIED_ROWS / $L;
    for (i64 k = 0; k < count[2]; k += DEPTH) {
        const i64 depth = smaller(DEPTH, count[2] - k);
        pack(panels, from(b, k, 0), depth, count[1], vectors);
        for (i64 top = 0; top < count[0]; top += COPIED_ROWS) {
            const i64 rows = smaller(COPIED_ROWS, count[0] - top), width = (rows - 1) / $L + 1;
            struct matrix left = from(a, top, k);
            if (a.across != 1) {
                pack(copied, (struct matrix){left.at, a.across, a.down}, depth, rows, width);
                left = (struct matrix){($S *)copied, 1, width * $L};
            }
            for (i64 i = 0; i < rows; i += ROWS) {
                for (int next = ROWS; next < 2 * ROWS && a.across == 1; next++)
                    prefetch(from(left, i + next, 0).at, depth * sizeof($S));
                strip(from(c, top + i, 0), from(left, i, 0), panels, from(k ? c : bias, top + i, 0), rows - i, count[1],
                      depth, vectors);
            }
        }
    }
    return 0;
}

i64 multiply(const argument *args) {
    const i64 columns = args[TILE + 1].i + MOST_VECTORS * $L, tiles = pieces(args, 0) * pieces(args, 1) * pieces(args, 2);
    use_huge_pages(args[C].p, args[BATCH].i * args[C + 1].i * sizeof($S));
    return run_tiles(multiply_tile, args, args[BATCH].i * tiles, DEPTH * (COPIED_ROWS + columns) * sizeof($S));
}
