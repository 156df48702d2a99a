// Template, once for each stored type: loads and stores. Pointers need no alignment beyond their element's, except
// to stream. Offsets and strides count elements. Nothing but the elements named is read or written.

typedef $E $T_element_$L __attribute__((may_alias));
typedef $Ex$L $T_packed_$L __attribute__((may_alias, aligned(1)));

#if $F
INLINE $V from_lanes_$Tx$L($I bits) { return decode_$Tx$L(bits); }
INLINE $I to_lanes_$Tx$L($V v) { return encode_$Tx$L(v); }
#else
INLINE $V from_lanes_$Tx$L($I bits) { return ($V)bits; }
INLINE $I to_lanes_$Tx$L($V v) { return ($I)v; }
#endif

INLINE $V load_$Tx$L(const void *p) {
#if $W >= 4
    return ($V)*(const $T_packed_$L *)p;
#elif $H && X86_MEMORY($B)
    $V v;
    __asm__("vcvtph2ps %1, %0" : "=v"(v) : "m"(*(const $T_packed_$L *)p));
    return v;
#elif $H && NEON($B)
    $V v;
    __asm__("fcvtl %0.4s, %1.4h" : "=w"(v) : "w"(*(const $T_packed_$L *)p));
    return v;
#else
    $Ex$L packed = *(const $T_packed_$L *)p;
    return from_lanes_$Tx$L(CONVERT_$L($I, packed));
#endif
}

INLINE void store_$Tx$L(void *p, $V v) {
#if $W >= 4
    *($T_packed_$L *)p = ($Ex$L)v;
#elif $H && X86_MEMORY($B)
    __asm__("vcvtps2ph $0, %1, %0" : "=m"(*($T_packed_$L *)p) : "v"(v));
#elif $H && NEON($B)
    __asm__("fcvtn %0.4h, %1.4s" : "=w"(*($T_packed_$L *)p) : "w"(v));
#else
    // GCC narrows well only by halves.
    *($T_packed_$L *)p = __builtin_convertvector(__builtin_convertvector(to_lanes_$Tx$L(v), u16x$L), $Ex$L);
#endif
}

// A store that bypasses the cache. p must be aligned to the bytes stored, and fence() must follow.
INLINE void stream_$Tx$L(void *p, $V v) {
#if X86_MEMORY($W * $L)
    $Ex$L packed;
    store_$Tx$L(&packed, v);
    __asm__("vmovntdq %1, %0" : "=m"(*($T_packed_$L *)p) : "v"(packed));
#else
    store_$Tx$L(p, v);
#endif
}

// The first n lanes, for 0 <= n <= $L. A load leaves 0 in the others.
#define STRIDED_$Tx$L(i, p) (i < n ? p[i * stride] : 0)
INLINE $V load_strided_$Tx$L(const void *p, i64 stride, i64 n) {
    const $T_element_$L *elements = p;
    if (__builtin_constant_p(stride + n) && stride == -1 && n == $L) {
        $V v = load_$Tx$L(elements - ($L - 1));
        return SHUFFLE($I, v, v, EACH_$L(PARTNER, ($L - 1)));
    }
    return from_lanes_$Tx$L(($I){EACH_$L(STRIDED_$Tx$L, elements)});
}

INLINE void store_strided_$Tx$L(void *p, i64 stride, $V v, i64 n) {
    $I bits = to_lanes_$Tx$L(v);
    for (int i = 0; i < $L && i < n; i++) (($T_element_$L *)p)[i * stride] = bits[i];
}

INLINE $V load_part_$Tx$L(const void *p, i64 n) {
#if $W >= 4 && X86_MEMORY($B) && defined(__AVX512VL__)
    $V v;
    __asm__("vmovup" BY_$S("s", "d") " %1, %0%{%2%}%{z%}"
            : "=v"(v) : "m"(*(const $T_packed_$L *)p), "Yk"((u16)((1 << n) - 1)));
    return v;
#elif $W >= 4 && X86_MEMORY($B)
    $V v;
    __asm__("vmaskmovps %1, %2, %0" : "=x"(v) : "m"(*(const $T_packed_$L *)p), "x"(iota_$I() < splat_$I(n)));
    return v;
#else
    $T_element_$L buffer[$L] = {0};
    copy_bytes(buffer, p, $W * n);
    return load_$Tx$L(buffer);
#endif
}

INLINE void store_part_$Tx$L(void *p, $V v, i64 n) {
#if $W >= 4 && X86_MEMORY($B) && defined(__AVX512VL__)
    __asm__("vmovup" BY_$S("s", "d") " %1, %0%{%2%}" : "+m"(*($T_packed_$L *)p) : "v"(v), "Yk"((u16)((1 << n) - 1)));
#elif $W >= 4 && X86_MEMORY($B)
    __asm__("vmaskmovps %1, %2, %0" : "+m"(*($T_packed_$L *)p) : "x"(v), "x"(iota_$I() < splat_$I(n)));
#else
    $T_element_$L buffer[$L];
    store_$Tx$L(buffer, v);
    copy_bytes(p, buffer, $W * n);
#endif
}

// Lanes that the mask leaves out are 0, and their offsets may be anything. The loads are scalar: gather instructions
// are no faster on AMD CPUs, nor on Intel ones with the Downfall fix.
#define PICKED_$Tx$L(i, p) p[offsets[i]]
#define GATHER_$Tx$L \
    const $T_element_$L *elements = p; \
    $I bits = {0}; \
    if (!any_i32x$L(~mask)) bits = ($I){EACH_$L(PICKED_$Tx$L, elements)}; \
    else for (int i = 0; i < $L; i++) bits[i] = mask[i] ? elements[offsets[i]] : 0; \
    return from_lanes_$Tx$L(bits);
INLINE $V gather32_$Tx$L(const void *p, i32x$L offsets, i32x$L mask) { GATHER_$Tx$L }
INLINE $V gather64_$Tx$L(const void *p, i64x$L offsets, i32x$L mask) { GATHER_$Tx$L }
#define gather_$Tx$L(p, offsets, mask) \
    _Generic((offsets), i32x$L: gather32_$Tx$L, default: gather64_$Tx$L)(p, offsets, mask)

// One element: loaded into every lane, or stored from the first.
INLINE $V load_one_$Tx$L(const void *p) { return from_lanes_$Tx$L(splat_$I(*(const $T_element_$L *)p)); }
INLINE void store_one_$Tx$L(void *p, $V v) { *($T_element_$L *)p = to_lanes_$Tx$L(v)[0]; }

// Elements first, first + stride, ... of a buffer that has `span` of them. Lanes that fall outside it are 0.
OUTLINE $V load_at_edge_$Tx$L(const void *p, i64 first, i64 stride, i64 span) {
    $I bits = {0};
    for (int i = 0; i < $L; i++)
        if ((u64)(first + i * stride) < (u64)span) bits[i] = ((const $T_element_$L *)p)[first + i * stride];
    return from_lanes_$Tx$L(bits);
}
INLINE $V load_within_$Tx$L(const void *p, i64 first, i64 stride, i64 span) {
    i64 reach = ($L - 1) * (stride < 0 ? -stride : stride), lowest = stride < 0 ? first - reach : first;
    if (RARELY(span <= reach || (u64)lowest >= (u64)(span - reach)))
        return (u64)(lowest + reach) >= (u64)(span + reach) ? ($V){0} : load_at_edge_$Tx$L(p, first, stride, span);
    const $T_element_$L *start = (const $T_element_$L *)p + first;
    return stride == 1 ? load_$Tx$L(start) : stride == 0 ? load_one_$Tx$L(start) : load_strided_$Tx$L(start, stride, $L);
}
