// Template, once for each of f32 and f64: the operations that are exact or correctly rounded, and rsqrt.

#define SIGN_$V (($I)splat_$V(-0.0f))

// The slow way, for rare functions and rare ranges.
OUTLINE $V each_$V($S (*function)($S), $V x) {
    for (int i = 0; i < $L; i++) x[i] = function(x[i]);
    return x;
}
OUTLINE $V each_pair_$V($S (*function)($S, $S), $V x, $V y) {
    for (int i = 0; i < $L; i++) x[i] = function(x[i], y[i]);
    return x;
}

#if X86($B)
#define UNARY_$V(x, x86, neon, libm) __asm__(x86 : "=v"(x) : "v"(x))
#elif NEON($B)
#define UNARY_$V(x, x86, neon, libm) __asm__(neon BY_$S(" %0.4s, %1.4s", " %0.2d, %1.2d") : "=w"(x) : "w"(x))
#else
#define UNARY_$V(x, x86, neon, libm) for (int i = 0; i < $L; i++) x[i] = LIBM_$S(libm)(x[i])
#endif
#ifdef __AVX512VL__
#define ROUND_$V(mode) "vrndscale" BY_$S("ps", "pd") " $" #mode ", %1, %0"
#else
#define ROUND_$V(mode) "vround" BY_$S("ps", "pd") " $" #mode ", %1, %0"
#endif
INLINE $V round_$V($V x) { UNARY_$V(x, ROUND_$V(8), "frintn", rint); return x; }
INLINE $V floor_$V($V x) { UNARY_$V(x, ROUND_$V(9), "frintm", floor); return x; }
INLINE $V ceil_$V($V x) { UNARY_$V(x, ROUND_$V(10), "frintp", ceil); return x; }
INLINE $V trunc_$V($V x) { UNARY_$V(x, ROUND_$V(11), "frintz", trunc); return x; }
INLINE $V sqrt_$V($V x) { UNARY_$V(x, "vsqrt" BY_$S("ps", "pd") " %1, %0", "fsqrt", sqrt); return x; }
INLINE $V rsqrt_$V($V x) { return 1 / sqrt_$V(x); }

INLINE $V abs_$V($V x) { return ($V)(($I)x & ~SIGN_$V); }
// x, negated in the lanes where `sign` has its sign bit set.
INLINE $V flip_$V($V x, $V sign) { return ($V)(($I)x ^ (($I)sign & SIGN_$V)); }
INLINE $V copysign_$V($V x, $V sign) { return flip_$V(abs_$V(x), sign); }

// a * b + c with one rounding on every target, which the range reductions rely on.
INLINE $V fma_$V($V a, $V b, $V c) {
#if X86($B) && !defined(__clang__) && $B == 64
    return BY_$S(__builtin_ia32_vfmaddps512_mask, __builtin_ia32_vfmaddpd512_mask)(a, b, c, -1, 4);
#elif X86($B) && !defined(__clang__) && $B == 32
    return BY_$S(__builtin_ia32_vfmaddps256, __builtin_ia32_vfmaddpd256)(a, b, c);
#elif X86($B) && !defined(__clang__)
    return BY_$S(__builtin_ia32_vfmaddps, __builtin_ia32_vfmaddpd)(a, b, c);
#elif X86($B)
    __asm__("vfmadd213" BY_$S("ps", "pd") " %2, %1, %0" : "+v"(a) : "v"(b), "v"(c));  // Clang's builtins come and go.
    return a;
#elif NEON($B)
    __asm__("fmla " BY_$S("%0.4s, %1.4s, %2.4s", "%0.2d, %1.2d, %2.2d") : "+w"(c) : "w"(a), "w"(b));
    return c;
#else
    for (int i = 0; i < $L; i++) c[i] = LIBM_$S(fma)(a[i], b[i], c[i]);
    return c;
#endif
}

// Clamps that keep a NaN in x. What a NaN bound does depends on the target.
INLINE $V at_least_$V($V x, $V bound) {
#if X86($B)
    __asm__("vmax" BY_$S("ps", "pd") " %1, %2, %0" : "=v"(x) : "v"(x), "v"(bound));
    return x;
#else
    return blend_$V(x < bound, bound, x);
#endif
}
INLINE $V at_most_$V($V x, $V bound) {
#if X86($B)
    __asm__("vmin" BY_$S("ps", "pd") " %1, %2, %0" : "=v"(x) : "v"(x), "v"(bound));
    return x;
#else
    return blend_$V(x > bound, bound, x);
#endif
}

// A lane of all ones is a NaN. With a constant b, one instruction is left. A tie (of zeros) gives a.
INLINE $V maximum_$V($V a, $V b) { return ($V)(($I)at_least_$V(a, b) | (b != b)); }
INLINE $V minimum_$V($V a, $V b) { return ($V)(($I)at_most_$V(a, b) | (b != b)); }

INLINE $V fmod_$V($V x, $V y) {
    $V a = abs_$V(x), b = abs_$V(y), quotient = trunc_$V(a / b);
    if (RARELY(any_$I(~((quotient < BY_$S(0x1p23f, 0x1p52)) & (b < INF))))) return each_pair_$V(LIBM_$S(fmod), x, y);
    // Rounding may have made the quotient one too large. The remainder is exact either way.
    $V rest = fma_$V(-quotient, b, a);
    return flip_$V(blend_$V(rest < 0, rest + b, rest), x);
}

// Moves a running sum into `total` and leaves behind what rounding lost, as in Kahan's summation.
INLINE void carry_$V($V *total, $V *running) {
    $V sum = *total + *running, lost = *running - (sum - *total);
    *running = ($V)(($I)lost & (abs_$V(lost) < INF));
    *total = sum;
}
