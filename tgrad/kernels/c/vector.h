// Template, once for each compute type: what floats and integers have in common.

INLINE $V splat_$V($S value) { return ($V){EACH_$L(SAME, value)}; }
INLINE $V iota_$V(void) { return ($V){EACH_$L(INDEX, 0)}; }

// As in C, a float that the integer type cannot hold gives an unspecified value.
INLINE f32x$L to_f32_$V($V v) { return CONVERT_$L(f32x$L, v); }
INLINE f64x$L to_f64_$V($V v) { return CONVERT_$L(f64x$L, v); }
INLINE i32x$L to_i32_$V($V v) { return CONVERT_$L(i32x$L, v); }
INLINE i64x$L to_i64_$V($V v) { return CONVERT_$L(i64x$L, v); }

// C's comparisons give masks as wide as their operands. blend takes those, and select takes i32 masks.
INLINE $V blend_$V($I mask, $V a, $V b) { return ($V)((mask & ($I)a) | (~mask & ($I)b)); }
INLINE $V select_$V(i32x$L mask, $V a, $V b) { return blend_$V(BY_$S(mask, CONVERT_$L($I, mask)), a, b); }
INLINE i32x$L eq_$V($V a, $V b) { return BY_$S(a == b, to_i32_$I(($I)(a == b))); }
INLINE i32x$L ne_$V($V a, $V b) { return BY_$S(a != b, to_i32_$I(($I)(a != b))); }
INLINE i32x$L lt_$V($V a, $V b) { return BY_$S(a < b, to_i32_$I(($I)(a < b))); }
INLINE i32x$L le_$V($V a, $V b) { return BY_$S(a <= b, to_i32_$I(($I)(a <= b))); }

INLINE $V add_$V($V a, $V b) { return a + b; }
INLINE $V mul_$V($V a, $V b) { return a * b; }
INLINE $V maximum_$V($V a, $V b);
INLINE $V minimum_$V($V a, $V b);

// Combines the lanes pairwise, in a fixed order.
#define FOLD_STEP_$V(op, v, distance) \
    if (distance < $L) v = op(v, SHUFFLE($I, v, v, EACH_$L(PARTNER, distance % $L)));
#define FOLD_$V(op, v) FOLD_STEP_$V(op, v, 8) FOLD_STEP_$V(op, v, 4) FOLD_STEP_$V(op, v, 2) FOLD_STEP_$V(op, v, 1)
INLINE $S sum_$V($V v) { FOLD_$V(add_$V, v) return v[0]; }
INLINE $S prod_$V($V v) { FOLD_$V(mul_$V, v) return v[0]; }
INLINE $S max_$V($V v) { FOLD_$V(maximum_$V, v) return v[0]; }
INLINE $S min_$V($V v) { FOLD_$V(minimum_$V, v) return v[0]; }

// Combines each lane with all those below it, or above it if `way` is -1. `neutral` is the identity of `op`.
#define SCAN_STEP_$V(op, v, neutral, way, distance) \
    if (distance < $L) v = op(SHUFFLE($I, v, neutral, EACH_$L(BEHIND_$L, way * distance)), v);
#define SCAN_$V(op, v, neutral, way) \
    SCAN_STEP_$V(op, v, neutral, way, 1) SCAN_STEP_$V(op, v, neutral, way, 2) \
    SCAN_STEP_$V(op, v, neutral, way, 4) SCAN_STEP_$V(op, v, neutral, way, 8)

// The same for h = a * (the h before) + b. Each lane is left with the a and b of all the steps up to it.
#define LINEAR_STEP_$V(a, b, way, distance) \
    if (distance < $L) { \
        b = a * SHUFFLE($I, b, splat_$V(0), EACH_$L(BEHIND_$L, way * distance)) + b; \
        a = a * SHUFFLE($I, a, splat_$V(1), EACH_$L(BEHIND_$L, way * distance)); \
    }
#define LINEAR_SCAN_$V(a, b, way) \
    LINEAR_STEP_$V(a, b, way, 1) LINEAR_STEP_$V(a, b, way, 2) LINEAR_STEP_$V(a, b, way, 4) LINEAR_STEP_$V(a, b, way, 8)
