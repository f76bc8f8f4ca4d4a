#include "resize.h"

#include <stdlib.h>

#define WEIGHT_BITS 22
#define HALF (1 << (WEIGHT_BITS - 1))

typedef int32_t pixel __attribute__((vector_size(16)));

/* Output i is the weighted sum of the `taps` inputs from firsts[i] on. */
typedef struct {
    size_t taps;
    size_t *firsts;
    int32_t *weights;
} filter;

static double triangle(double distance) {
    distance = distance < 0 ? -distance : distance;
    return distance < 1 ? 1 - distance : 0;
}

static bool make_filter(filter *self, tfr_axis axis) {
    double scale = (double)axis.extent / (double)axis.to, radius = scale > 1 ? scale : 1, narrow = 1 / radius;
    self->taps = (size_t)(2 * radius) + 1;
    if (self->taps > axis.from) self->taps = axis.from;
    self->firsts = calloc(axis.to, sizeof *self->firsts);
    self->weights = calloc(axis.to, self->taps * sizeof *self->weights);
    if (!self->firsts || !self->weights) return false;
    for (size_t i = 0; i < axis.to; i++) {
        double centre = ((double)i + 0.5) * scale, left = centre - radius + 0.5, total = 0;
        size_t first = left > 0 ? (size_t)left : 0;
        if (first > axis.from - self->taps) first = axis.from - self->taps;
        self->firsts[i] = first;
        for (size_t k = 0; k < self->taps; k++) total += triangle(((double)(first + k) - centre + 0.5) * narrow);
        for (size_t k = 0; total > 0 && k < self->taps; k++) {
            double weight = triangle(((double)(first + k) - centre + 0.5) * narrow) / total;
            self->weights[i * self->taps + k] = (int32_t)(0.5 + weight * (1 << WEIGHT_BITS));
        }
    }
    return true;
}

TFR_INLINE void narrow_row(uint8_t *restrict out, const int32_t *restrict sums, size_t count) {
    for (size_t i = 0; i < count; i++) {
        int32_t value = sums[i] >> WEIGHT_BITS;
        out[i] = (uint8_t)(value > 255 ? 255 : value);
    }
}

/* A pixel is always loaded and stored as four values; the next one overwrites the excess. */
TFR_INLINE void filter_row(const filter *across, size_t taps, const int32_t *restrict wide, int32_t *restrict sums,
                           size_t channels, size_t width) {
    for (size_t i = 0; i < width; i++) {
        const int32_t *source = wide + across->firsts[i] * channels, *weights = across->weights + i * taps;
        pixel sum = {HALF, HALF, HALF, HALF}, next;
        for (size_t k = 0; k < taps; k++) {
            memcpy(&next, source + k * channels, sizeof next);
            sum += next * weights[k];
        }
        memcpy(sums + i * channels, &sum, sizeof sum);
    }
}

typedef struct {
    const uint8_t *in;
    uint8_t *between, *out;
    int32_t *wide, *sums;
    size_t channels;
    tfr_axis x, y;
    filter across, down;
} work;

TFR_INLINE void both_passes(const work *w) {
    size_t in_row = w->x.from * w->channels, out_row = w->x.to * w->channels;
    int32_t *restrict wide = w->wide, *restrict sums = w->sums;
    for (size_t row = 0; row < w->y.from; row++) {
        const uint8_t *restrict source = w->in + row * in_row;
        for (size_t i = 0; i < in_row; i++) wide[i] = source[i];
        switch (w->across.taps) { /* A constant unrolls. Draft mode leaves mostly these. */
        case 3: filter_row(&w->across, 3, wide, sums, w->channels, w->x.to); break;
        case 4: filter_row(&w->across, 4, wide, sums, w->channels, w->x.to); break;
        case 5: filter_row(&w->across, 5, wide, sums, w->channels, w->x.to); break;
        case 6: filter_row(&w->across, 6, wide, sums, w->channels, w->x.to); break;
        default: filter_row(&w->across, w->across.taps, wide, sums, w->channels, w->x.to);
        }
        narrow_row(w->between + row * out_row, sums, out_row);
    }
    for (size_t row = 0; row < w->y.to; row++) {
        for (size_t i = 0; i < out_row; i++) sums[i] = HALF;
        for (size_t k = 0; k < w->down.taps; k++) {
            const uint8_t *restrict source = w->between + (w->down.firsts[row] + k) * out_row;
            int32_t weight = w->down.weights[row * w->down.taps + k];
            if (weight)
                for (size_t i = 0; i < out_row; i++) sums[i] += source[i] * weight;
        }
        narrow_row(w->out + row * out_row, sums, out_row);
    }
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void both_passes_avx2(const work *w) { both_passes(w); }
#endif

static void run(const work *w) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        both_passes_avx2(w);
        return;
    }
#endif
    both_passes(w);
}

bool tfr_resize(const uint8_t *in, uint8_t *out, size_t channels, tfr_axis x, tfr_axis y) {
    work w = {.in = in, .out = out, .channels = channels, .x = x, .y = y};
    w.between = malloc(y.from * x.to * channels);
    w.wide = calloc(x.from * channels + 4, sizeof *w.wide);
    w.sums = calloc(x.to * channels + 4, sizeof *w.sums);
    bool good = w.between && w.wide && w.sums && make_filter(&w.across, x) && make_filter(&w.down, y);
    if (good) run(&w);
    void *owned[] = {w.between, w.wide, w.sums, w.across.firsts, w.across.weights, w.down.firsts, w.down.weights};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) free(owned[i]);
    return good;
}
