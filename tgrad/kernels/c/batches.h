// Template, once for each of f32 and f64: the commonest functions on n <= 4 vectors at once, in place, with the same
// bits as in functions.h. One vector is a long chain of dependent instructions, and a CPU looks only so far ahead for
// others. So each step here is taken for all the vectors before the next.

#define ALL_$V _Pragma("GCC unroll 4") for (int v = 0; v < n; v++)
#define POLYNOMIALS_$V(name, x, y) polynomials_$V(n, x, y, name##_terms_$S, sizeof name##_terms_$S / sizeof($S))

INLINE void polynomials_$V(int n, const $V *x, $V *y, const $S *terms, int count) {
    if (count > 5) {  // already two chains
        ALL_$V y[v] = polynomial_$V(x[v], terms, count);
        return;
    }
    ALL_$V y[v] = splat_$V(terms[count - 1]);
#pragma GCC unroll 4
    for (int k = count - 2; k >= 0; k--) {
        ALL_$V y[v] = fma_$V(y[v], x[v], splat_$V(terms[k]));
    }
}

// As exp_reduce, with r in place of x.
INLINE void exps_reduce_$V(int n, $V *x, $U *exponent) {
    $V whole[4];
    ALL_$V whole[v] = fma_$V(x[v], LOG2E_$V, SHIFTER_$V);
    ALL_$V exponent[v] = ($U)whole[v] << MANTISSA_$V, whole[v] -= SHIFTER_$V;
    ALL_$V x[v] = fma_$V(whole[v], -LN2_$V, x[v]);
    ALL_$V x[v] = fma_$V(whole[v], -LN2_REST_$V, x[v]);
}

OUTLINE $V exp_outlined_$V($V x) { return exp_$V(x); }

INLINE void exps_$V(int n, $V *x) {
    $V r[4], y[4];
    $U exponent[4];
    $I rare = {0};
    ALL_$V r[v] = x[v];
    exps_reduce_$V(n, r, exponent);
    POLYNOMIALS_$V(exp, r, y);
    ALL_$V y[v] = fma_$V(y[v], r[v], ONE_$V);
    ALL_$V y[v] = ($V)(($U)y[v] + exponent[v]);
    ALL_$V rare |= ($I)abs_$V(x[v]) > ($I)EXP_LIMIT_$V;
    if (RARELY(any_$I(rare))) {
        $I hard = {0};
        ALL_$V {  // masked scores are common, and their result is plain 0
            $I nothing = x[v] < K_$V(-105, -746);
            y[v] = ($V)(($I)y[v] & ~nothing);
            hard |= (($I)abs_$V(x[v]) > ($I)EXP_LIMIT_$V) & ~nothing;
        }
        if (RARELY(any_$I(hard))) { ALL_$V y[v] = exp_outlined_$V(x[v]); }
    }
    ALL_$V x[v] = y[v];
}

INLINE void sigmoids_$V(int n, $V *x) {
    $V y[4], half = splat_$V(0.5f);
    $U exponent[4];
    ALL_$V x[v] = -at_most_$V(at_least_$V(x[v], K_$V(-89.5f, -710.5)), splat_$V(40));
    exps_reduce_$V(n, x, exponent);
    POLYNOMIALS_$V(exp, x, y);
    ALL_$V y[v] = fma_$V(y[v], x[v], ONE_$V);
    ALL_$V y[v] = fma_$V(y[v], ($V)(exponent[v] + ($U)half), half);
    ALL_$V x[v] = half / y[v];
}

INLINE void tanhs_$V(int n, $V *x) {
    $V r[4], y[4];
    $U exponent[4];
    ALL_$V r[v] = at_most_$V(abs_$V(x[v]), splat_$V(20));
    ALL_$V r[v] += r[v];
    exps_reduce_$V(n, r, exponent);
    POLYNOMIALS_$V(expm1, r, y);
    ALL_$V y[v] = fma_$V(y[v], r[v] * r[v], r[v]);
    ALL_$V r[v] = ($V)(exponent[v] + ($U)ONE_$V), y[v] = fma_$V(y[v], r[v], r[v] - 1);
    ALL_$V y[v] /= y[v] + 2;
    ALL_$V x[v] = flip_$V(y[v], x[v]);
}

// As log_assemble, with the result in place of f.
INLINE void logs_assemble_$V(int n, $V *f, const $V *exponent) {
    $V z[4], y[4];
    ALL_$V f[v] /= fma_$V(f[v], splat_$V(0.5f), ONE_$V);
    ALL_$V z[v] = f[v] * f[v];
    POLYNOMIALS_$V(log, z, y);
    ALL_$V y[v] = fma_$V(f[v] * z[v], y[v], f[v]);
    ALL_$V f[v] = fma_$V(exponent[v], LN2_$V, y[v]);
}

INLINE void logs_$V(int n, $V *x) {
    $V exponent[4];
    ALL_$V x[v] = log_split_$V(x[v], &exponent[v]) - 1;
    logs_assemble_$V(n, x, exponent);
}

OUTLINE $V log1p_outlined_$V($V x) { return log1p_$V(x); }

INLINE void log1ps_$V(int n, $V *x) {
    $V f[4], exponent[4];
    $I rare = {0};
    ALL_$V {
        $V u = 1 + x[v], scale = ($V)(($U)split_$V(u, &exponent[v]) - ($U)u + ($U)ONE_$V);
        f[v] = fma_$V(x[v], scale, scale - 1);
        rare |= abnormal_$V(u, K_$V(0x1p125f, 0x1p1021));
    }
    logs_assemble_$V(n, f, exponent);
    ALL_$V f[v] = copysign_$V(f[v], x[v]);
    if (RARELY(any_$I(rare))) { ALL_$V f[v] = log1p_outlined_$V(x[v]); }
    ALL_$V x[v] = f[v];
}
