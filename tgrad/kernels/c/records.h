// Template, once for each stored type: $L records of 2, 3 or 4 elements in memory, one vector for each component.
// Shuffles stay within blocks of $Q lanes. With AVX2 a block is half a vector, because crossing halves is slow and
// loading or storing them apart is not.

// A piece is the kth vector of the records, or with two blocks, the kth block of each half of the records.
#define NTH_$Tx$L(p, k) (($T_element_$L *)p + (k) * $Q)
typedef $E $T_block_$L __attribute__((vector_size($W * $Q), may_alias, aligned(1)));
#define BLOCK_$Tx$L(p, k) (*($T_block_$L *)NTH_$Tx$L(p, k))

INLINE $V load_piece_$Tx$L(const void *p, int k, int width) {
#if $Q == $L
    return load_$Tx$L(NTH_$Tx$L(p, k));
#elif X86_MEMORY($B)
    $V v;
    __asm__("vinsertf128 $1, %2, %t1, %0" : "=x"(v) : "x"(BLOCK_$Tx$L(p, k)), "m"(BLOCK_$Tx$L(p, width + k)));
    return v;
#else
    $T_block_$L blocks[] = {BLOCK_$Tx$L(p, k), BLOCK_$Tx$L(p, width + k)};
    return load_$Tx$L(blocks);
#endif
}

// Stores the blocks in the order of their addresses, which lets streamed ones fill whole lines.
INLINE void put_pieces_$Tx$L(void *p, const $V *pieces, int width, int streamed) {
#pragma GCC unroll 8
    for (int k = 0; k < width * $L / $Q; k++) {
#if $Q == $L
        if (streamed) stream_$Tx$L(NTH_$Tx$L(p, k), pieces[k]);
        else store_$Tx$L(NTH_$Tx$L(p, k), pieces[k]);
#else
        $T_block_$L block = ((union { $V whole; $T_block_$L half[2]; }){pieces[k % width]}).half[k / width];
#if X86_MEMORY($B)
        if (streamed) __asm__("vmovntdq %1, %0" : "=m"(BLOCK_$Tx$L(p, k)) : "x"(block));
        else
#endif
        BLOCK_$Tx$L(p, k) = block;
#endif
    }
}

// Lanes of a followed by b: every other one, or those of their low or high halves in turn.
#define UNZIP_$Tx$L(i, odd) (i - i % $Q + 2 * i % $Q + odd + i % $Q * 2 / $Q * $L)
#define ZIP_$Tx$L(i, high) (i - i % $Q + (i % $Q + high * $Q) / 2 + i % 2 * $L)
#define PICK_$Tx$L(a, b, ORDER, k) SHUFFLE($I, a, b, EACH_$L(ORDER, k))

INLINE void unzip_$Tx$L($V a, $V b, $V *even, $V *odd) {
    *even = PICK_$Tx$L(a, b, UNZIP_$Tx$L, 0);
    *odd = PICK_$Tx$L(a, b, UNZIP_$Tx$L, 1);
}

INLINE void zip_$Tx$L($V a, $V b, $V *zipped) {
    zipped[0] = PICK_$Tx$L(a, b, ZIP_$Tx$L, 0);
    zipped[1] = PICK_$Tx$L(a, b, ZIP_$Tx$L, 1);
}

INLINE void load2_$Tx$L(const void *p, $V *x, $V *y) {
    unzip_$Tx$L(load_piece_$Tx$L(p, 0, 2), load_piece_$Tx$L(p, 1, 2), x, y);
}

INLINE void put2_$Tx$L(void *p, $V x, $V y, int streamed) {
    $V pieces[2];
    zip_$Tx$L(x, y, pieces);
    put_pieces_$Tx$L(p, pieces, 2, streamed);
}

INLINE void load4_$Tx$L(const void *p, $V *x, $V *y, $V *z, $V *w) {
    $V xz_low, yw_low, xz_high, yw_high;
    unzip_$Tx$L(load_piece_$Tx$L(p, 0, 4), load_piece_$Tx$L(p, 1, 4), &xz_low, &yw_low);
    unzip_$Tx$L(load_piece_$Tx$L(p, 2, 4), load_piece_$Tx$L(p, 3, 4), &xz_high, &yw_high);
    unzip_$Tx$L(xz_low, xz_high, x, z);
    unzip_$Tx$L(yw_low, yw_high, y, w);
}

INLINE void put4_$Tx$L(void *p, $V x, $V y, $V z, $V w, int streamed) {
    $V xz[2], yw[2], pieces[4];
    zip_$Tx$L(x, z, xz);
    zip_$Tx$L(y, w, yw);
    zip_$Tx$L(xz[0], yw[0], pieces);
    zip_$Tx$L(xz[1], yw[1], pieces + 2);
    put_pieces_$Tx$L(p, pieces, 4, streamed);
}

// Three blocks hold $Q triples. As 3 and $Q are coprime, each lane holds each component in exactly one of them. So a
// vector takes two blends and one permutation.
#define HOLDER_$Tx$L(i, component) (i % $Q % 3 == component ? 0 : ($Q + i % $Q) % 3 == component ? 1 : 2)
#define IF_IN_SECOND_$Tx$L(i, component) (i + $L * (HOLDER_$Tx$L(i, component) == 1))
#define IF_IN_THIRD_$Tx$L(i, component) (i + $L * (HOLDER_$Tx$L(i, component) == 2))
#define LANE_OF_TRIPLE_$Tx$L(i, component) (i - i % $Q + (3 * i + component) % $Q)
#define IF_Y_$Tx$L(i, piece) (i + $L * ((piece * $Q + i % $Q) % 3 == 1))
#define IF_Z_$Tx$L(i, piece) (i + $L * ((piece * $Q + i % $Q) % 3 == 2))
#define TRIPLE_OF_LANE_$Tx$L(i, component) (i - i % $Q + (HOLDER_$Tx$L(i, component) * $Q + i % $Q) / 3)
#define COMPONENT_$Tx$L(v, k) \
    v = PICK_$Tx$L(a, b, IF_IN_SECOND_$Tx$L, k), v = PICK_$Tx$L(v, c, IF_IN_THIRD_$Tx$L, k), \
    v = PICK_$Tx$L(v, v, LANE_OF_TRIPLE_$Tx$L, k)
#define PIECE_$Tx$L(k) PICK_$Tx$L(PICK_$Tx$L(x, y, IF_Y_$Tx$L, k), z, IF_Z_$Tx$L, k)

INLINE void load3_$Tx$L(const void *p, $V *x, $V *y, $V *z) {
    $V a = load_piece_$Tx$L(p, 0, 3), b = load_piece_$Tx$L(p, 1, 3), c = load_piece_$Tx$L(p, 2, 3);
    COMPONENT_$Tx$L(*x, 0), COMPONENT_$Tx$L(*y, 1), COMPONENT_$Tx$L(*z, 2);
}

INLINE void put3_$Tx$L(void *p, $V x, $V y, $V z, int streamed) {
    x = PICK_$Tx$L(x, x, TRIPLE_OF_LANE_$Tx$L, 0);
    y = PICK_$Tx$L(y, y, TRIPLE_OF_LANE_$Tx$L, 1);
    z = PICK_$Tx$L(z, z, TRIPLE_OF_LANE_$Tx$L, 2);
    put_pieces_$Tx$L(p, ($V[]){PIECE_$Tx$L(0), PIECE_$Tx$L(1), PIECE_$Tx$L(2)}, 3, streamed);
}

#define store2_$Tx$L(...) put2_$Tx$L(__VA_ARGS__, 0)
#define store3_$Tx$L(...) put3_$Tx$L(__VA_ARGS__, 0)
#define store4_$Tx$L(...) put4_$Tx$L(__VA_ARGS__, 0)
#define stream2_$Tx$L(...) put2_$Tx$L(__VA_ARGS__, 1)
#define stream3_$Tx$L(...) put3_$Tx$L(__VA_ARGS__, 1)
#define stream4_$Tx$L(...) put4_$Tx$L(__VA_ARGS__, 1)
