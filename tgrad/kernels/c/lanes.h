// Template, once for each lane count: the vector types, masks and casts. A boolean is an i32 lane of 0 or -1.

typedef f32 f32x$L __attribute__((vector_size(4 * $L)));
typedef f64 f64x$L __attribute__((vector_size(8 * $L)));
typedef i32 i32x$L __attribute__((vector_size(4 * $L)));
typedef i64 i64x$L __attribute__((vector_size(8 * $L)));
typedef u32 u32x$L __attribute__((vector_size(4 * $L)));
typedef u64 u64x$L __attribute__((vector_size(8 * $L)));
typedef i16 i16x$L __attribute__((vector_size(2 * $L)));
typedef u16 u16x$L __attribute__((vector_size(2 * $L)));
typedef i8 i8x$L __attribute__((vector_size($L)));
typedef u8 u8x$L __attribute__((vector_size($L)));

// GCC 12 makes one instruction of this, and several of a __builtin_convertvector that widens.
#define CONVERT_$L(type, v) ((type){EACH_$L(LANE, v)})

// For shuffles. ZIP alternates the lanes of two vectors, starting from lane `first` of each.
#define ZIP_$L(i, first) (first + i / 2 + i % 2 * $L)
// Three vectors hold $L triples. As 3 and $L are coprime, each lane holds each component in exactly one of them.
#define HOLDER_$L(i, component) (i % 3 == component ? 0 : ($L + i) % 3 == component ? 1 : 2)
#define IF_IN_SECOND_$L(i, component) (i + $L * (HOLDER_$L(i, component) == 1))
#define IF_IN_THIRD_$L(i, component) (i + $L * (HOLDER_$L(i, component) == 2))
#define IF_Y_$L(i, vector) (i + $L * ((vector * $L + i) % 3 == 1))
#define IF_Z_$L(i, vector) (i + $L * ((vector * $L + i) % 3 == 2))
#define LANE_OF_TRIPLE_$L(i, component) ((3 * i + component) % $L)
#define TRIPLE_OF_LANE_$L(i, component) ((HOLDER_$L(i, component) * $L + i) / 3)
