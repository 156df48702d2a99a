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

// For EACH_$L: the lane that is `distance` below lane i, or else the first of a second vector.
#define BEHIND_$L(i, distance) (0 <= i - (distance) && i - (distance) < $L ? i - (distance) : $L)

// GCC 12 makes one instruction of this, and several of a __builtin_convertvector that widens.
#define CONVERT_$L(type, v) ((type){EACH_$L(LANE, v)})
