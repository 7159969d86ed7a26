/* Adam on fp32 masters in one loop, built by _adam_native.py with GRAD and COPY set to formats.
 *
 * Every rounding is spelled out and the build forbids contraction, so an element's bits depend
 * neither on the vector width nor on where a tensor was cut. */

#include <math.h>
#include <stdint.h>
#include <string.h>

enum format { none, float32, bfloat16, float16 };

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
#define MULTIPLY_ADD(a, b, c) fmaf(a, b, c)
#else
#define MULTIPLY_ADD(a, b, c) ((a) * (b) + (c)) /* fmaf would be emulated, very slowly */
#endif

struct options {
    double lr, beta1, beta2, eps, l2, shrink, factor;
};

static inline uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The 16-bit formats are converted on the bits, because compilers do not vectorise their own. */

#define REBIAS ((127u - 15u) << 23) /* from fp16's exponent to fp32's */
#define INFINITE 0x7f800000u

static inline float widen(uint32_t half) {
    if (GRAD == bfloat16) return float_of(half << 16);
    int32_t size = half & 0x7fff;
    uint32_t subnormal = bits_of((float)size * 0x1p-24f), shifted = (uint32_t)size << 13;
    uint32_t large = size < 0x7c00 ? shifted + REBIAS : shifted | INFINITE;
    return float_of((size < 0x400 ? subnormal : large) | (half & 0x8000) << 16);
}

static inline uint32_t drop_to_nearest_even(uint32_t bits, int places) {
    return (bits + (1u << (places - 1)) - 1 + (bits >> places & 1)) >> places;
}

static inline uint16_t narrow(float value) {
    uint32_t bits = bits_of(value), size = bits & 0x7fffffff;
    if (COPY == bfloat16) return size > INFINITE ? 0x7fc0 : drop_to_nearest_even(bits, 16);
    /* Floats just above one half are spaced like fp16's subnormals, so this sum rounds for us. */
    uint32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f);
    uint32_t half = size < bits_of(0x1p-14f) ? subnormal : drop_to_nearest_even(size - REBIAS, 13);
    half = half < 0x7c00 ? half : 0x7c00;
    return (size > INFINITE ? 0x7e00 : half) | (bits >> 16 & 0x8000);
}

/* In floats. The processor's own prefetcher stops at every page; ours does not. */
enum { CACHE_LINE = 16, STRIP = 64, AHEAD = 512 };

static void update(float *restrict masters, const void *restrict grads, float *restrict exp_avgs,
                   float *restrict exp_avg_sqs, uint16_t *restrict copies, int64_t start,
                   int64_t stop, const struct options *options, double step) {
    const float step_size = options->lr / (1 - pow(options->beta1, step));
    const float root_correction = sqrt(1 - pow(options->beta2, step));
    const float weight1 = 1 - options->beta1, weight2 = 1 - options->beta2, beta2 = options->beta2;
    const float eps = options->eps, l2 = options->l2;
    const float shrink = options->shrink, factor = options->factor;
    /* Interpolating from the nearer end keeps the first moment accurate for any beta1. */
    const int from_average = weight1 < 0.5f;
    const float slope = from_average ? weight1 : weight1 - 1;
    const float *wide_grads = grads;
    const uint16_t *half_grads = grads;

    for (int64_t strip = start; strip < stop; strip += STRIP) {
        const int64_t end = strip + STRIP < stop ? strip + STRIP : stop;
        if (end + AHEAD <= stop)
            for (int64_t i = strip + AHEAD; i < strip + AHEAD + STRIP; i += CACHE_LINE) {
                __builtin_prefetch(masters + i);
                __builtin_prefetch(exp_avgs + i);
                __builtin_prefetch(exp_avg_sqs + i);
                __builtin_prefetch(GRAD == float32 ? (void *)&wide_grads[i] : &half_grads[i]);
                if (COPY != none) __builtin_prefetch(copies + i);
            }
        for (int64_t i = strip; i < end; i++) {
            float grad = GRAD == float32 ? wide_grads[i] : widen(half_grads[i]);
            float master = masters[i], exp_avg = exp_avgs[i];
            grad *= factor;
            grad = l2 != 0 ? MULTIPLY_ADD(master, l2, grad) : grad;
            exp_avg = MULTIPLY_ADD(slope, grad - exp_avg, from_average ? exp_avg : grad);
            float exp_avg_sq = MULTIPLY_ADD(weight2 * grad, grad, beta2 * exp_avg_sqs[i]);
            float denominator = sqrtf(exp_avg_sq) / root_correction + eps;
            master = master * shrink - step_size * exp_avg / denominator;
            masters[i] = master;
            exp_avgs[i] = exp_avg;
            exp_avg_sqs[i] = exp_avg_sq;
            if (COPY != none) copies[i] = narrow(master);
        }
    }
}

/* Update elements [start, stop) of `count` tensors laid end to end. The table has a column for each
 * tensor, and rows for its size and the addresses of its master, gradient, moments, copy
 * and step. */
void adam(const int64_t *table, int64_t count, int64_t start, int64_t stop,
          const struct options *options) {
    for (const int64_t *entry = table; entry < table + count && stop > 0; entry++) {
#define ROW(row) ((void *)(intptr_t)entry[(row) * count])
        int64_t size = entry[0];
        if (start < size)
            update(ROW(1), ROW(2), ROW(3), ROW(4), ROW(5), start > 0 ? start : 0,
                   stop < size ? stop : size, options, *(const float *)ROW(6));
        start -= size;
        stop -= size;
    }
}
