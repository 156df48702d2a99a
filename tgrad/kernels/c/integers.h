// Template, once for each of i32 and i64. Arithmetic wraps (-fwrapv) and never traps.

INLINE $V maximum_$V($V a, $V b) { return blend_$V(a > b, a, b); }
INLINE $V minimum_$V($V a, $V b) { return blend_$V(a < b, a, b); }
INLINE $V abs_$V($V a) { return blend_$V(a < 0, -a, a); }
INLINE $V fma_$V($V a, $V b, $V c) { return a * b + c; }

// Whether any lane of a mask is set.
INLINE int any_$V($V mask) {
#if X86($B) && $B == 64
    u16 lanes;
    __asm__("vpmov" BY_$S("d", "q") "2m %1, %0" : "=k"(lanes) : "v"(mask));
    return lanes != 0;
#elif X86($B)
    int lanes;
    __asm__("vmovmskps %1, %0" : "=r"(lanes) : "x"(mask));
    return lanes != 0;
#elif NEON($B)
    f32 largest;
    __asm__("umaxv %s0, %1.4s" : "=w"(largest) : "w"(mask));
    return largest != 0;
#else
    return min_$V(mask) != 0;
#endif
}

// Truncates. Division by 0 gives 0.
INLINE $V idiv_$V($V a, $V b) {
    $V divisor = blend_$V((b == 0) | (b == -1), splat_$V(1), b);
#if BY_$S(1, 0)
    // There is no vector division of integers, but f64 holds these exactly.
    $V quotient = __builtin_convertvector(to_f64_$V(a) / to_f64_$V(divisor), $V);
#else
    $V quotient = a / divisor;
#endif
    return blend_$V(b == -1, -a, quotient) & (b != 0);
}

// Has the sign of a. Division by 0 leaves a.
INLINE $V fmod_$V($V a, $V b) { return a - idiv_$V(a, b) * b; }

// The lanes that are in range(end).
INLINE i32x$L within_$V($V v, i64 end) { return le_$V(splat_$V(0), v) & lt_$V(v, splat_$V(end)); }
