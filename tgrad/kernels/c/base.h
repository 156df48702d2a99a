// Scalar types and the target. No system header is included: parsing immintrin.h alone takes longer than a build.

typedef __INT8_TYPE__ i8;
typedef __INT16_TYPE__ i16;
typedef __INT32_TYPE__ i32;
typedef __INT64_TYPE__ i64;
typedef __UINT8_TYPE__ u8;
typedef __UINT16_TYPE__ u16;
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;
typedef float f32;
typedef double f64;

#define INLINE static inline __attribute__((always_inline, unused))
#define OUTLINE static __attribute__((noinline, unused))
#define RARELY(condition) __builtin_expect_with_probability(condition, 0, 0.999)
#define INF __builtin_inff()
#define NAN __builtin_nanf("")

// BY_<type>(a, b) is a for a 32-bit type and b for a 64-bit one.
#define BY_f32(a, b) a
#define BY_f64(a, b) b
#define BY_i32(a, b) a
#define BY_i64(a, b) b

#define LIBM_f32(name) name##f
#define LIBM_f64(name) name
f32 rintf(f32), floorf(f32), ceilf(f32), truncf(f32), sqrtf(f32), fmaf(f32, f32, f32), fmodf(f32, f32),
    sinf(f32), cosf(f32), expm1f(f32), sinhf(f32), coshf(f32), asinhf(f32), acoshf(f32), erfcf(f32), lgammaf(f32),
    hypotf(f32, f32);
f64 rint(f64), floor(f64), ceil(f64), trunc(f64), sqrt(f64), fma(f64, f64, f64), fmod(f64, f64),
    sin(f64), cos(f64), expm1(f64), sinh(f64), cosh(f64), asinh(f64), acosh(f64), erfc(f64), lgamma(f64),
    hypot(f64, f64);

// Whether a vector of this many bytes is one register of the instruction set. All other vectors take portable code.
#if defined(__AVX512F__) && defined(__AVX512VL__) && defined(__AVX512BW__) && defined(__AVX512DQ__) && defined(__FMA__)
#define X86(bytes) (16 <= (bytes) && (bytes) <= 64)
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define X86(bytes) (16 <= (bytes) && (bytes) <= 32)
#else
#define X86(bytes) 0
#endif
#ifdef __aarch64__
#define NEON(bytes) ((bytes) == 16)
#else
#define NEON(bytes) 0
#endif

// AddressSanitizer cannot see into assembly, so under it all memory is reached from C.
#ifndef __has_feature
#define __has_feature(name) 0
#endif
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
#define X86_MEMORY(bytes) 0
#else
#define X86_MEMORY(bytes) X86(bytes)
#endif

// Lanes of a followed by b, chosen by constant indices. `indices` is the integer vector type of the same shape.
#ifdef __clang__
#define SHUFFLE(indices, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(indices, a, b, ...) __builtin_shuffle(a, b, (indices){__VA_ARGS__})
#endif

// Arguments for EACH_$L(F, x), which is F(0, x), F(1, x), ... for each lane.
#define INDEX(i, unused) i
#define SAME(i, value) value
#define LANE(i, v) (v)[i]
#define PARTNER(i, distance) (i ^ distance)

// Makes this thread's streamed stores visible to others. Call it once, after the last of them.
INLINE void fence(void) {
#if X86(16)
    __asm__ volatile("sfence" ::: "memory");
#endif
}

// For a few bytes. Volatile keeps this a loop: a call to memcpy would make the kernel save its vector registers.
INLINE void copy_bytes(void *to, const void *from, i64 count) {
    for (i64 k = 0; k < count; k++) ((volatile u8 *)to)[k] = ((const u8 *)from)[k];
}

INLINE i64 smaller(i64 a, i64 b) { return a < b ? a : b; }

// A hint, which is harmless at any address.
INLINE void prefetch(const void *p, int bytes) {
#pragma GCC unroll 8
    for (int line = 0; line < bytes; line += 64) __builtin_prefetch((const char *)p + line);
}
