#include "resize.h"

#include <stdlib.h>

#define WEIGHT_BITS 22
#define HALF (1 << (WEIGHT_BITS - 1))

typedef int32_t pair __attribute__((vector_size(32))); /* two pixels */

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
    double scale = (double)(axis.end - axis.start) / (double)axis.to, radius = scale > 1 ? scale : 1, narrow = 1 / radius;
    self->taps = (size_t)(2 * radius) + 1;
    if (self->taps > axis.from) self->taps = axis.from;
    self->firsts = calloc(axis.to, sizeof *self->firsts);
    self->weights = calloc(axis.to, self->taps * sizeof *self->weights);
    if (!self->firsts || !self->weights) return false;
    for (size_t i = 0; i < axis.to; i++) {
        size_t place = axis.mirrored ? axis.to - 1 - i : i;
        double centre = axis.start + ((double)place + 0.5) * scale, left = centre - radius + 0.5, total = 0;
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

typedef struct {
    const uint8_t *in;
    uint8_t *between, *out;
    int32_t *wide, *sums;
    size_t stride, step, channels;
    tfr_axis x, y;
    filter across, down;
} work;

/* Filter two rows at once. `wide` holds, for each x, four values of the one and then of the other.
 * A pixel is always stored as four values; the next one overwrites the excess. */
TFR_INLINE void filter_rows(const work *w, size_t taps, const int32_t *restrict wide, int32_t *restrict upper,
                            int32_t *restrict lower) {
    const size_t *firsts = w->across.firsts, channels = w->channels, width = w->x.to;
    const int32_t *weights = w->across.weights;
    for (size_t i = 0; i < width; i++, weights += taps) {
        pair sum = {HALF, HALF, HALF, HALF, HALF, HALF, HALF, HALF}, next;
        for (size_t k = 0; k < taps; k++) {
            memcpy(&next, wide + 8 * (firsts[i] + k), sizeof next);
            sum += next * weights[k];
        }
        memcpy(upper + i * channels, &sum, sizeof sum / 2);
        memcpy(lower + i * channels, (const uint8_t *)&sum + sizeof sum / 2, sizeof sum / 2);
    }
}

TFR_INLINE void widen_rows(const work *w, const uint8_t *restrict upper, const uint8_t *restrict lower,
                           int32_t *restrict wide) {
    size_t step = w->step, width = w->x.from;
    if (step == 4) {
        for (size_t x = 0; x < width; x++) {
            pair first = {0}, second = {0};
            first += (int32_t)tfr_load32(upper + 4 * x);
            second += (int32_t)tfr_load32(lower + 4 * x);
            const pair is_first = {-1, -1, -1, -1, 0, 0, 0, 0}, shifts = {0, 8, 16, 24, 0, 8, 16, 24};
            pair both = ((first & is_first) | (second & ~is_first)) >> shifts & 0xff;
            memcpy(wide + 8 * x, &both, sizeof both);
        }
        return;
    }
    for (size_t c = 0; c < w->channels; c++)
        for (size_t x = 0; x < width; x++) {
            wide[8 * x + c] = upper[x * step + c];
            wide[8 * x + 4 + c] = lower[x * step + c];
        }
}

TFR_INLINE void both_passes(const work *w) {
    size_t in_row = w->stride, out_row = w->x.to * w->channels;
    int32_t *sums = w->sums, *lower = w->sums + out_row + 4;
    for (size_t row = 0; row < w->y.from; row += 2) {
        size_t below = row + 1 < w->y.from ? row + 1 : row;
        widen_rows(w, w->in + row * in_row, w->in + below * in_row, w->wide);
        switch (w->across.taps) { /* A constant unrolls. Draft mode leaves mostly these. */
        case 3: filter_rows(w, 3, w->wide, sums, lower); break;
        case 4: filter_rows(w, 4, w->wide, sums, lower); break;
        case 5: filter_rows(w, 5, w->wide, sums, lower); break;
        case 6: filter_rows(w, 6, w->wide, sums, lower); break;
        default: filter_rows(w, w->across.taps, w->wide, sums, lower);
        }
        narrow_row(w->between + row * out_row, sums, out_row);
        narrow_row(w->between + below * out_row, lower, out_row);
    }
    for (size_t row = 0; row < w->y.to; row++) {
        int32_t *restrict total = sums;
        for (size_t i = 0; i < out_row; i++) total[i] = HALF;
        for (size_t k = 0; k < w->down.taps; k++) {
            const uint8_t *restrict source = w->between + (w->down.firsts[row] + k) * out_row;
            int32_t weight = w->down.weights[row * w->down.taps + k];
            if (weight)
                for (size_t i = 0; i < out_row; i++) total[i] += source[i] * weight;
        }
        narrow_row(w->out + row * out_row, total, out_row);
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

bool tfr_resize(const uint8_t *in, size_t stride, size_t step, uint8_t *out, size_t channels, tfr_axis x, tfr_axis y) {
    work w = {.in = in, .out = out, .stride = stride, .step = step, .channels = channels, .x = x, .y = y};
    w.between = malloc(y.from * x.to * channels);
    w.wide = calloc(8 * x.from, sizeof *w.wide);
    w.sums = calloc(2 * (x.to * channels + 4), sizeof *w.sums);
    bool good = w.between && w.wide && w.sums && make_filter(&w.across, x) && make_filter(&w.down, y);
    if (good) run(&w);
    void *owned[] = {w.between, w.wide, w.sums, w.across.firsts, w.across.weights, w.down.firsts, w.down.weights};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) free(owned[i]);
    return good;
}
