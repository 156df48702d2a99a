// Template, once for each lane count: between a stored format, whose bits sit in the low end of integer lanes, and
// the type that computes on it. Floats round to nearest even and keep NaN. Integers wrap.

INLINE f32x$L decode_bf16x$L(i32x$L bits) { return (f32x$L)((u32x$L)bits << 16); }

INLINE f32x$L round_bf16_f32x$L(f32x$L v) {
    u32x$L bits = (u32x$L)v;
    return (f32x$L)(((bits + 0x7fff + (bits >> 16 & 1)) | (u32x$L)(v != v)) & 0xffff0000);
}

INLINE i32x$L encode_bf16x$L(f32x$L v) { return (i32x$L)((u32x$L)round_bf16_f32x$L(v) >> 16); }

INLINE f32x$L decode_f16x$L(i32x$L bits) {
    i32x$L size = bits & 0x7fff, rebased = (size << 13) + ((127 - 15) << 23);
    f32x$L v = blend_f32x$L(size < 0x400, to_f32_i32x$L(size) * 0x1p-24f, (f32x$L)rebased);
    return (f32x$L)((i32x$L)v | ((size >= 0x7c00) & 0x7f800000) | (i32x$L)((u32x$L)(bits & 0x8000) << 16));
}

INLINE i32x$L encode_f16x$L(f32x$L v) {
    f32x$L a = abs_f32x$L(v);
    i32x$L bits = (i32x$L)a, normal = (bits - ((127 - 15) << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    // The spacing of floats above 0.5 is that of f16's denormals.
    i32x$L size = blend_i32x$L(a < 0x1p-14f, (i32x$L)(a + 0.5f) - 0x3f000000, normal);
    size = minimum_i32x$L(size, splat_i32x$L(0x7c00));
    return blend_i32x$L(v != v, splat_i32x$L(0x7e00), size) | ((i32x$L)v >> 16 & 0x8000);
}

// The half-sized register that holds operand 0 as f16.
#if $L == 16
#define HALF_REGISTER_$L "%t0"
#else
#define HALF_REGISTER_$L "%x0"
#endif

INLINE f32x$L round_f16_f32x$L(f32x$L v) {
#if X86(4 * $L)
    __asm__("vcvtps2ph $0, %1, " HALF_REGISTER_$L "\n\tvcvtph2ps " HALF_REGISTER_$L ", %0" : "=v"(v) : "v"(v));
    return v;
#elif NEON(4 * $L)
    __asm__("fcvtn %0.4h, %1.4s\n\tfcvtl %0.4s, %0.4h" : "=w"(v) : "w"(v));
    return v;
#else
    return decode_f16x$L(encode_f16x$L(v));
#endif
}

INLINE i32x$L decode_boolx$L(i32x$L bits) { return bits != 0; }
INLINE i32x$L encode_boolx$L(i32x$L mask) { return mask & 1; }
