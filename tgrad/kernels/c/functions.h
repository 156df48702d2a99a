// Template, once for each of f32 and f64: exp, log and their kin. docs/cpu-math.md states their accuracy.
// Where a rare lane sends a vector down a slow branch, the other lanes keep their bits: a result never depends on
// its neighbours, so two kernels that compute one value agree whatever their tiling.

#define MANTISSA_$V BY_$S(23, 52)
#define K_$V(single, double) splat_$V(BY_$S(single, double))
#define ONE_$V splat_$V(1)
// Adding this rounds to an integer, and leaves that integer in the low bits.
#define SHIFTER_$V K_$V(0x1.8p23f, 0x1.8p52)
#define LN2_$V K_$V(0x1.62e43p-1f, 0x1.62e42fefa39efp-1)
#define LN2_REST_$V K_$V(-0x1.05c61p-29f, 0x1.abc9e3b39803fp-56)
#define LOG2E_$V K_$V(0x1.715476p0f, 0x1.71547652b82fep0)
#define PI_$V K_$V(0x1.921fb6p1f, 0x1.921fb54442d18p1)
#define SMALLEST_NORMAL_$V K_$V(0x1p-126f, 0x1p-1022)
// exp(x) and exp(-x) are normal numbers up to here.
#define EXP_LIMIT_$V K_$V(87, 708)
#define POLYNOMIAL_$V(name, x) polynomial_$V(x, name##_terms_$S, sizeof name##_terms_$S / sizeof($S))
// Replaces the lanes of y in which `rare` holds by libm's result.
#define REPAIR_$V(y, rare, name, x) if (RARELY(any_$I(rare))) y = blend_$V(rare, each_$V(LIBM_$S(name), x), y)

// Horner's rule on every `step`th term from `first`.
INLINE $V horner_$V($V x, const $S *terms, int count, int first, int step) {
    int last = count - 1 - (count - 1 - first) % step;
    $V sum = splat_$V(terms[last]);
#pragma GCC unroll 16
    for (int k = last - step; k >= first; k -= step) sum = fma_$V(sum, x, splat_$V(terms[k]));
    return sum;
}

// A long polynomial takes its even and odd terms apart, which halves the chain of dependent instructions.
INLINE $V polynomial_$V($V x, const $S *terms, int count) {
    if (count <= 5) return horner_$V(x, terms, count, 0, 1);
    return fma_$V(horner_$V(x * x, terms, count, 1, 2), x, horner_$V(x * x, terms, count, 0, 2));
}

// Splits x into n log(2) + r and returns r. Adding `exponent` to the bits of a float multiplies it by 2^n.
INLINE $V exp_reduce_$V($V x, $U *exponent) {
    $V shifted = fma_$V(x, LOG2E_$V, SHIFTER_$V), n = shifted - SHIFTER_$V;
    *exponent = ($U)shifted << MANTISSA_$V;
    return fma_$V(n, -LN2_REST_$V, fma_$V(n, -LN2_$V, x));
}

// exp(r) 2^n, where x is about n log(2) + r.
INLINE $V exp_assemble_$V($V x, $V r, $U exponent) {
    $U bits = ($U)fma_$V(POLYNOMIAL_$V(exp, r), r, ONE_$V) + exponent;
    if (RARELY(any_$I(($I)abs_$V(x) > ($I)EXP_LIMIT_$V))) {
        // A denormal comes from adding at a higher scale: a product that underflows stalls many CPUs.
        $V raised = ($V)(bits + 64 * ($U)SMALLEST_NORMAL_$V), edge = SMALLEST_NORMAL_$V * 0x1p64f;
        $V low = blend_$V(raised < edge, ($V)(($U)(raised + edge) - ($U)edge), ($V)bits);
        $V half = ($V)(bits - ($U)SMALLEST_NORMAL_$V), high = blend_$V(x < K_$V(89, 710), half + half, x + INF);
        return blend_$V(x < 0, ($V)(($I)low & (x > K_$V(-105, -746))), high);
    }
    return ($V)bits;
}

INLINE $V exp_$V($V x) {
    $U exponent;
    $V r = exp_reduce_$V(x, &exponent);
    return exp_assemble_$V(x, r, exponent);
}

// For |x| up to EXP_LIMIT. Loses the sign of a zero.
INLINE $V expm1_core_$V($V x) {
    $U exponent;
    $V r = exp_reduce_$V(x, &exponent), scale = ($V)(exponent + ($U)ONE_$V);
    return fma_$V(fma_$V(POLYNOMIAL_$V(expm1, r), r * r, r), scale, scale - 1);
}

INLINE $V expm1_$V($V x) {
    $V y = copysign_$V(expm1_core_$V(at_least_$V(x, splat_$V(-40))), x);
    REPAIR_$V(y, x > EXP_LIMIT_$V, expm1, x);
    return y;
}

// As 0.5 / (0.5 + exp(-x) / 2). The clamps put exp(-x) / 2 where it adds nothing, or where its scale is infinite.
INLINE $V sigmoid_$V($V x) {
    $U exponent;
    $V clamped = at_most_$V(at_least_$V(x, K_$V(-89.5f, -710.5)), splat_$V(40));
    $V r = exp_reduce_$V(-clamped, &exponent), half = splat_$V(0.5f);
    return half / fma_$V(fma_$V(POLYNOMIAL_$V(exp, r), r, ONE_$V), ($V)(exponent + ($U)half), half);
}

INLINE $V tanh_$V($V x) {
    $V a = at_most_$V(abs_$V(x), splat_$V(20)), e = expm1_core_$V(a + a);
    return flip_$V(e / (e + 2), x);
}

INLINE $V sinh_$V($V x) {
    $V a = abs_$V(x), e = expm1_core_$V(a), y = flip_$V(0.5f * (e + e / (e + 1)), x);
    REPAIR_$V(y, a > EXP_LIMIT_$V, sinh, x);
    return y;
}

INLINE $V cosh_$V($V x) {
    $V a = abs_$V(x), e = expm1_core_$V(a), y = fma_$V(0.5f * e, e / (e + 1), ONE_$V);
    REPAIR_$V(y, a > EXP_LIMIT_$V, cosh, x);
    return y;
}

// With w = (1 + x P(x))^8 - 1, erf is w / (1 + w), which is accurate near 0 and never passes 1.
INLINE $V erf_$V($V x) {
    $V a = at_most_$V(abs_$V(x), K_$V(4, 6)), w = a * POLYNOMIAL_$V(erf, a);
    w = fma_$V(w, w, w + w);
    w = fma_$V(w, w, w + w);
    w = fma_$V(w, w, w + w);
    return flip_$V(w / (w + 1), x);
}

// Splits a positive normal x into m 2^n with sqrt(1/2) <= m < sqrt(2), and returns m.
INLINE $V split_$V($V x, $V *n) {
    $U root = ($U)K_$V(0x1.6a09e6p-1f, 0x1.6a09e667f3bcdp-1), bits = ($U)x + (($U)ONE_$V - root);
    *n = ($V)(bits >> MANTISSA_$V | ($U)SHIFTER_$V) - (SHIFTER_$V + K_$V(127, 1023));
    return ($V)((bits & (($U)SMALLEST_NORMAL_$V - 1)) + root);
}

// Whether x is anything but a normal number from 0 up to `limit`, in one signed comparison of the bits.
INLINE $I abnormal_$V($V x, $V limit) {
    $I shift = SIGN_$V - ($I)SMALLEST_NORMAL_$V;
    return ($I)x + shift > ($I)limit + shift - 1;
}

// Splits any x. Where its logarithm is not finite, n is that logarithm.
INLINE $V log_split_$V($V x, $V *n) {
    $V m = split_$V(x, n);
    if (RARELY(any_$I(abnormal_$V(x, splat_$V(INF))))) {
        $I tiny = x < SMALLEST_NORMAL_$V;
        // Scales by 2^64 without multiplying a denormal.
        $V edge = SMALLEST_NORMAL_$V * 0x1p64f, raised = ($V)(($I)x | ($I)edge) - edge;
        m = split_$V(blend_$V(tiny, raised, x), n);
        $V special = blend_$V(x == 0, splat_$V(-INF), ($V)(($I)x | (x < 0)));
        *n = blend_$V((x > 0) & (x < INF), *n - ($V)(tiny & ($I)splat_$V(64)), special);
    }
    return m;
}

// log(1 + f) + n log(2).
INLINE $V log_assemble_$V($V f, $V n) {
    $V s = f / fma_$V(f, splat_$V(0.5f), ONE_$V), z = s * s;
    return fma_$V(n, LN2_$V, fma_$V(s * z, POLYNOMIAL_$V(log, z), s));
}

INLINE $V log_$V($V x) {
    $V n, m = log_split_$V(x, &n);
    return log_assemble_$V(m - 1, n);
}

// f = (1 + x) 2^-n - 1 is formed from x, so that the rounding of 1 + x does not reach it.
INLINE $V log1p_$V($V x) {
    $V u = 1 + x, n, m = split_$V(u, &n), scale = ($V)(($U)m - ($U)u + ($U)ONE_$V);
    $V f = fma_$V(x, scale, scale - 1);
    $I rare = abnormal_$V(u, K_$V(0x1p125f, 0x1p1021));
    if (RARELY(any_$I(rare))) {
        f = blend_$V(rare, m - 1, f);
        n = blend_$V((u > 0) & (u < INF), n, blend_$V(u == 0, splat_$V(-INF), ($V)(($I)u | (u < 0))));
    }
    return copysign_$V(log_assemble_$V(f, n), x);
}

INLINE $V asinh_$V($V x) {
    $V a = abs_$V(x), y = flip_$V(log1p_$V(fma_$V(a, a / (1 + sqrt_$V(fma_$V(a, a, ONE_$V))), a)), x);
    REPAIR_$V(y, a > 0x1p60f, asinh, x);
    return y;
}

INLINE $V acosh_$V($V x) {
    $V t = x - 1, y = log1p_$V(t + sqrt_$V(fma_$V(t, t, t + t)));
    REPAIR_$V(y, (x < 1) | (x > 0x1p60f), acosh, x);
    return y;
}

INLINE $V atanh_$V($V x) {
    $V a = abs_$V(x);
    return flip_$V(0.5f * log1p_$V((a + a) / (1 - a)), x);
}

// a + b, whose rounding error is added to `rest`. a must be 0 or the larger of the two.
INLINE $V add_exactly_$V($V a, $V b, $V *rest) {
    $V sum = a + b;
    *rest += b - (sum - a);
    return sum;
}

// log(x) to about 12 more bits than the type holds: the result plus `rest`.
INLINE $V log_extended_$V($V x, $V *rest) {
    $V n, f = log_split_$V(x, &n) - 1, half = 0.5f * f, inverse = 1 / (1 + half);
    $V s = f * inverse, s_rest = fma_$V(-s, half, f - s) * inverse;
    $V z = s * s, cube = z * s, cube_rest = fma_$V(fma_$V(s, s, -z), s, fma_$V(z, s, -cube));
    $V twelfth = splat_$V(1.0 / 12), term = cube * twelfth, whole = n * LN2_$V;
    *rest = fma_$V(fma_$V(term, splat_$V(-12), cube) + cube_rest, twelfth, fma_$V(0.25f * z, s_rest, s_rest));
    *rest += fma_$V(n, LN2_REST_$V, fma_$V(n, LN2_$V, -whole));
    $V small = add_exactly_$V(add_exactly_$V(s, term, rest), cube * z * POLYNOMIAL_$V(pow, z), rest);
    return add_exactly_$V(whole, small, rest);
}

INLINE $V pow_$V($V x, $V y) {
    $U exponent;
    $V rest, logarithm = log_extended_$V(abs_$V(x), &rest), t = y * logarithm;
    $V r = exp_reduce_$V(t, &exponent) + fma_$V(y, rest, fma_$V(y, logarithm, -t));
    $V result = exp_assemble_$V(t, r, exponent);
    if (RARELY(any_$I((($I)x < 0) | (t != t)))) {
        $I whole = trunc_$V(y) == y, odd = whole & (trunc_$V(0.5f * y) != 0.5f * y);
        result = flip_$V(result, ($V)(($I)x & odd));
        result = ($V)(($I)result | (~whole & (x < 0) & (x > -INF)));
        result = blend_$V((y == 0) | (x == 1) | ((x == -1) & (abs_$V(y) == INF)), ONE_$V, result);
    }
    return result;
}

// Up to here three floats hold enough of pi.
#define TRIG_LIMIT_$V K_$V(0x1p18f, 0x1p40)
#define INVERSE_PI_$V K_$V(0x1.45f306p-2f, 0x1.45f306dc9c883p-2)

// sin(x - n pi), negated where the integer in `shifted` is odd. The parts of pi are all positive, which keeps -0.
INLINE $V sin_core_$V($V x, $V n, $V shifted) {
    $V r = fma_$V(n, -K_$V(0x1.921fb4p1f, 0x1.921fb54442d18p1), x);
    r = fma_$V(n, -K_$V(0x1.4442dp-23f, 0x1.1a62633145c06p-53), r);
    r = fma_$V(n, -K_$V(0x1.846988p-47f, 0x1.c1cd129024e08p-106), r);
    $V y = r * fma_$V(POLYNOMIAL_$V(sin, r * r), r * r, ONE_$V);
    // Rounding past 1 would make acos(cos(x)) a NaN. The f32 polynomial is tuned, and tested, never to do so.
    y = BY_$S(y, at_least_$V(at_most_$V(y, ONE_$V), -ONE_$V));
    return ($V)(($U)y ^ ($U)shifted << BY_$S(31, 63));
}

INLINE $V sin_$V($V x) {
    $V shifted = fma_$V(x, INVERSE_PI_$V, SHIFTER_$V), y = sin_core_$V(x, shifted - SHIFTER_$V, shifted);
    REPAIR_$V(y, abs_$V(x) > TRIG_LIMIT_$V, sin, x);
    return y;
}

INLINE $V cos_$V($V x) {
    $V a = abs_$V(x), shifted = fma_$V(a, INVERSE_PI_$V, splat_$V(0.5f)) + SHIFTER_$V;
    $V y = sin_core_$V(a, shifted - SHIFTER_$V - 0.5f, shifted);
    REPAIR_$V(y, a > TRIG_LIMIT_$V, cos, x);
    return y;
}

INLINE $V tan_$V($V x) { return sin_$V(x) / cos_$V(x); }

// Takes the angle in the first octant and reflects it.
INLINE $V atan2_$V($V y, $V x) {
    $V a = abs_$V(y), b = abs_$V(x);
    $I steep = a > b;
    $V q = blend_$V(steep, b, a) / blend_$V(steep, a, b);
    q = blend_$V(a == b, ($V)(($I)ONE_$V & (a != 0)), q);  // 0 / 0 and inf / inf
    $V z = q * q, angle = fma_$V(q * z, POLYNOMIAL_$V(atan, z), q);
    angle = blend_$V(steep, 0.5f * PI_$V - angle, angle);
    return flip_$V(blend_$V(($I)x < 0, PI_$V - angle, angle), y);
}

INLINE $V atan_$V($V x) { return atan2_$V(x, ONE_$V); }
INLINE $V asin_$V($V x) { return atan2_$V(x, sqrt_$V(fma_$V(-x, x, ONE_$V))); }
INLINE $V acos_$V($V x) { return atan2_$V(sqrt_$V(fma_$V(-x, x, ONE_$V)), x); }

INLINE $V hypot_$V($V x, $V y) {
    $V square = fma_$V(x, x, y * y), length = sqrt_$V(square);
    $I rare = ~((square > K_$V(0x1p-100f, 0x1p-960)) & (square < INF)) & ((x != 0) | (y != 0));
    if (RARELY(any_$I(rare))) length = blend_$V(rare, each_pair_$V(LIBM_$S(hypot), x, y), length);
    return length;
}

INLINE $V erfc_$V($V x) { return each_$V(LIBM_$S(erfc), x); }
INLINE $V lgamma_$V($V x) { return each_$V(LIBM_$S(lgamma), x); }
