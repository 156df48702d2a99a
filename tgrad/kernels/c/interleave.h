// Template, once for each compute type: $L records of 2, 3 or 4 elements in memory, one vector for each component.

INLINE $V evens_$V($V a, $V b) { return SHUFFLE($I, a, b, EACH_$L(ALTERNATE, 0)); }
INLINE $V odds_$V($V a, $V b) { return SHUFFLE($I, a, b, EACH_$L(ALTERNATE, 1)); }
INLINE $V zip_low_$V($V a, $V b) { return SHUFFLE($I, a, b, EACH_$L(ZIP_$L, 0)); }
INLINE $V zip_high_$V($V a, $V b) { return SHUFFLE($I, a, b, EACH_$L(ZIP_$L, $L / 2)); }

INLINE void load2_$V(const void *p, $V *x, $V *y) {
    $V a = load_$V(p), b = load_$V((const $S *)p + $L);
    *x = evens_$V(a, b);
    *y = odds_$V(a, b);
}

INLINE void store2_$V(void *p, $V x, $V y) {
    store_$V(p, zip_low_$V(x, y));
    store_$V(($S *)p + $L, zip_high_$V(x, y));
}

INLINE void load4_$V(const void *p, $V *x, $V *y, $V *z, $V *w) {
    $V xz_low, yw_low, xz_high, yw_high;
    load2_$V(p, &xz_low, &yw_low);
    load2_$V((const $S *)p + 2 * $L, &xz_high, &yw_high);
    *x = evens_$V(xz_low, xz_high);
    *y = evens_$V(yw_low, yw_high);
    *z = odds_$V(xz_low, xz_high);
    *w = odds_$V(yw_low, yw_high);
}

INLINE void store4_$V(void *p, $V x, $V y, $V z, $V w) {
    store2_$V(p, zip_low_$V(x, z), zip_low_$V(y, w));
    store2_$V(($S *)p + 2 * $L, zip_high_$V(x, z), zip_high_$V(y, w));
}

// Triples take two blends and one permutation for each vector. lanes.h has the index arithmetic.
#define MERGE_$V(a, b, c, FROM_B, FROM_C, k) \
    SHUFFLE($I, SHUFFLE($I, a, b, EACH_$L(FROM_B, k)), c, EACH_$L(FROM_C, k))
#define PERMUTE_$V(v, ORDER, k) SHUFFLE($I, v, v, EACH_$L(ORDER, k))

INLINE void load3_$V(const void *p, $V *x, $V *y, $V *z) {
    $V a = load_$V(p), b = load_$V((const $S *)p + $L), c = load_$V((const $S *)p + 2 * $L);
    $V xs = MERGE_$V(a, b, c, IF_IN_SECOND_$L, IF_IN_THIRD_$L, 0);
    $V ys = MERGE_$V(a, b, c, IF_IN_SECOND_$L, IF_IN_THIRD_$L, 1);
    $V zs = MERGE_$V(a, b, c, IF_IN_SECOND_$L, IF_IN_THIRD_$L, 2);
    *x = PERMUTE_$V(xs, LANE_OF_TRIPLE_$L, 0);
    *y = PERMUTE_$V(ys, LANE_OF_TRIPLE_$L, 1);
    *z = PERMUTE_$V(zs, LANE_OF_TRIPLE_$L, 2);
}

INLINE void store3_$V(void *p, $V x, $V y, $V z) {
    x = PERMUTE_$V(x, TRIPLE_OF_LANE_$L, 0);
    y = PERMUTE_$V(y, TRIPLE_OF_LANE_$L, 1);
    z = PERMUTE_$V(z, TRIPLE_OF_LANE_$L, 2);
    store_$V(p, MERGE_$V(x, y, z, IF_Y_$L, IF_Z_$L, 0));
    store_$V(($S *)p + $L, MERGE_$V(x, y, z, IF_Y_$L, IF_Z_$L, 1));
    store_$V(($S *)p + 2 * $L, MERGE_$V(x, y, z, IF_Y_$L, IF_Z_$L, 2));
}
