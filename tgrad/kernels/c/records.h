// Template, once for each stored type: $L records of 2, 3 or 4 elements in memory, one vector for each component.

#define NTH_$Tx$L(p, k) (($T_element_$L *)p + k * $L)

INLINE void load2_$Tx$L(const void *p, $V *x, $V *y) {
    $V a = load_$Tx$L(p), b = load_$Tx$L(NTH_$Tx$L(p, 1));
    *x = evens_$V(a, b);
    *y = odds_$V(a, b);
}

INLINE void load3_$Tx$L(const void *p, $V *x, $V *y, $V *z) {
    $V a = load_$Tx$L(p), b = load_$Tx$L(NTH_$Tx$L(p, 1)), c = load_$Tx$L(NTH_$Tx$L(p, 2));
    $V xs = MERGE_$V(a, b, c, IF_IN_SECOND_$L, IF_IN_THIRD_$L, 0);
    $V ys = MERGE_$V(a, b, c, IF_IN_SECOND_$L, IF_IN_THIRD_$L, 1);
    $V zs = MERGE_$V(a, b, c, IF_IN_SECOND_$L, IF_IN_THIRD_$L, 2);
    *x = PERMUTE_$V(xs, LANE_OF_TRIPLE_$L, 0);
    *y = PERMUTE_$V(ys, LANE_OF_TRIPLE_$L, 1);
    *z = PERMUTE_$V(zs, LANE_OF_TRIPLE_$L, 2);
}

INLINE void load4_$Tx$L(const void *p, $V *x, $V *y, $V *z, $V *w) {
    $V xz_low, yw_low, xz_high, yw_high;
    load2_$Tx$L(p, &xz_low, &yw_low);
    load2_$Tx$L(NTH_$Tx$L(p, 2), &xz_high, &yw_high);
    *x = evens_$V(xz_low, xz_high);
    *y = evens_$V(yw_low, yw_high);
    *z = odds_$V(xz_low, xz_high);
    *w = odds_$V(yw_low, yw_high);
}

// `put` is store or stream.
#define PUT2_$Tx$L(put, p, x, y) put(p, zip_low_$V(x, y)); put(NTH_$Tx$L(p, 1), zip_high_$V(x, y));
#define PUT3_$Tx$L(put) \
    x = PERMUTE_$V(x, TRIPLE_OF_LANE_$L, 0); \
    y = PERMUTE_$V(y, TRIPLE_OF_LANE_$L, 1); \
    z = PERMUTE_$V(z, TRIPLE_OF_LANE_$L, 2); \
    put(p, MERGE_$V(x, y, z, IF_Y_$L, IF_Z_$L, 0)); \
    put(NTH_$Tx$L(p, 1), MERGE_$V(x, y, z, IF_Y_$L, IF_Z_$L, 1)); \
    put(NTH_$Tx$L(p, 2), MERGE_$V(x, y, z, IF_Y_$L, IF_Z_$L, 2));
#define PUT4_$Tx$L(put) \
    PUT2_$Tx$L(put, p, zip_low_$V(x, z), zip_low_$V(y, w)) \
    PUT2_$Tx$L(put, NTH_$Tx$L(p, 2), zip_high_$V(x, z), zip_high_$V(y, w))
INLINE void store2_$Tx$L(void *p, $V x, $V y) { PUT2_$Tx$L(store_$Tx$L, p, x, y) }
INLINE void store3_$Tx$L(void *p, $V x, $V y, $V z) { PUT3_$Tx$L(store_$Tx$L) }
INLINE void store4_$Tx$L(void *p, $V x, $V y, $V z, $V w) { PUT4_$Tx$L(store_$Tx$L) }
INLINE void stream2_$Tx$L(void *p, $V x, $V y) { PUT2_$Tx$L(stream_$Tx$L, p, x, y) }
INLINE void stream3_$Tx$L(void *p, $V x, $V y, $V z) { PUT3_$Tx$L(stream_$Tx$L) }
INLINE void stream4_$Tx$L(void *p, $V x, $V y, $V z, $V w) { PUT4_$Tx$L(stream_$Tx$L) }
