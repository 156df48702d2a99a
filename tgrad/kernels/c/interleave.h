// Template, once for each compute type: the shuffles between records and vectors of their components.

INLINE $V evens_$V($V a, $V b) { return SHUFFLE($I, a, b, EACH_$L(ALTERNATE, 0)); }
INLINE $V odds_$V($V a, $V b) { return SHUFFLE($I, a, b, EACH_$L(ALTERNATE, 1)); }
INLINE $V zip_low_$V($V a, $V b) { return SHUFFLE($I, a, b, EACH_$L(ZIP_$L, 0)); }
INLINE $V zip_high_$V($V a, $V b) { return SHUFFLE($I, a, b, EACH_$L(ZIP_$L, $L / 2)); }

// Triples take two blends and one permutation for each vector. lanes.h has the index arithmetic.
#define MERGE_$V(a, b, c, FROM_B, FROM_C, k) \
    SHUFFLE($I, SHUFFLE($I, a, b, EACH_$L(FROM_B, k)), c, EACH_$L(FROM_C, k))
#define PERMUTE_$V(v, ORDER, k) SHUFFLE($I, v, v, EACH_$L(ORDER, k))
