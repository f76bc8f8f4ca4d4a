#include "resize.h"

#include <stdlib.h>

#define WEIGHT_BITS 22
#define HALF (1 << (WEIGHT_BITS - 1))

/* Output i is the weighted sum of the `taps` inputs from firsts[i] on. */
typedef struct {
    size_t taps;
    size_t *firsts;
    int32_t *weights;
} filter;

/* A triangle, or Keys' cubic with a = -0.5. */
static double kernel(double x, bool cubic) {
    x = x < 0 ? -x : x;
    if (!cubic) return x < 1 ? 1 - x : 0;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

static bool make_filter(filter *self, tfr_axis axis, bool cubic) {
    double scale = (double)(axis.end - axis.start) / (double)axis.to, width = scale > 1 ? scale : 1, narrow = 1 / width;
    double radius = cubic ? 2 * width : width;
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
        for (size_t k = 0; k < self->taps; k++) total += kernel(((double)(first + k) - centre + 0.5) * narrow, cubic);
        for (size_t k = 0; total > 0 && k < self->taps; k++) {
            double weight = kernel(((double)(first + k) - centre + 0.5) * narrow, cubic) / total;
            self->weights[i * self->taps + k] = (int32_t)((weight < 0 ? -0.5 : 0.5) + weight * (1 << WEIGHT_BITS));
        }
    }
    return true;
}

typedef struct {
    const uint8_t *in;
    uint8_t *between, *out, *pairs, *line;
    const tfr_form *form;
    size_t stride, step, channels;
    tfr_axis x, y;
    filter across, down;
} work;

TFR_INLINE uint8_t narrow(int32_t sum) { return sum < 0 ? 0 : sum >> WEIGHT_BITS > 255 ? 255 : (uint8_t)(sum >> WEIGHT_BITS); }

/* Two rows are filtered at once. `pairs` holds, for each x, four bytes of the one and then four of the other. */
TFR_INLINE void pair_rows(const work *w, const uint8_t *restrict upper, const uint8_t *restrict lower) {
    uint8_t *restrict pairs = w->pairs;
    size_t step = w->step, width = w->x.from;
    if (step == 4) {
        uint32_t *restrict pixels = (uint32_t *)pairs;
        for (size_t x = 0; x < width; x++)
            pixels[2 * x] = tfr_load32(upper + 4 * x), pixels[2 * x + 1] = tfr_load32(lower + 4 * x);
        return;
    }
    for (size_t c = 0; c < w->channels; c++)
        for (size_t x = 0; x < width; x++) pairs[8 * x + c] = upper[x * step + c], pairs[8 * x + 4 + c] = lower[x * step + c];
}

/* A pixel is always stored as four bytes; the next one overwrites the excess, and rows have room for it. */
static void filter_across(const work *w, uint8_t *upper, uint8_t *lower) {
    const int32_t *weights = w->across.weights;
    for (size_t i = 0, taps = w->across.taps; i < w->x.to; i++, weights += taps) {
        const uint8_t *source = w->pairs + 8 * w->across.firsts[i];
        int32_t sums[8] = {HALF, HALF, HALF, HALF, HALF, HALF, HALF, HALF};
        for (size_t k = 0; k < taps; k++)
            for (size_t c = 0; c < 8; c++) sums[c] += source[8 * k + c] * weights[k];
        for (size_t c = 0; c < 4; c++) upper[i * w->channels + c] = narrow(sums[c]), lower[i * w->channels + c] = narrow(sums[4 + c]);
    }
}

/* Make bytes [start, count) of an output row from `taps` rows that are `pitch` apart. */
static void filter_down(const uint8_t *source, size_t pitch, const int32_t *weights, size_t taps, uint8_t *out, size_t start,
                        size_t count) {
    enum { RUN = 64 };
    for (; start < count; start += RUN) {
        size_t size = count - start < RUN ? count - start : RUN;
        int32_t sums[RUN];
        for (size_t i = 0; i < size; i++) sums[i] = HALF;
        for (size_t k = 0; k < taps; k++)
            for (size_t i = 0; i < size; i++) sums[i] += source[k * pitch + start + i] * weights[k];
        for (size_t i = 0; i < size; i++) out[start + i] = narrow(sums[i]);
    }
}

/* Put a finished row, which is still in the cache, into its place. With constant `channels` it is vector code. */
TFR_INLINE void store_with(const work *w, size_t row, size_t channels) {
    const uint8_t *restrict line = w->line;
    size_t width = w->x.to;
    float scales[4], offsets[4];
    memcpy(scales, w->form->scales, sizeof scales), memcpy(offsets, w->form->offsets, sizeof offsets);
    if (!w->form->planar) {
        float *restrict out = (float *)(void *)w->out + row * width * channels;
        for (size_t x = 0; x < width; x++)
            for (size_t c = 0; c < channels; c++) out[x * channels + c] = line[x * channels + c] * scales[c] + offsets[c];
        return;
    }
    for (size_t c = 0; c < channels; c++) {
        size_t start = (c * w->y.to + row) * width;
        if (w->form->floats) {
            float *restrict out = (float *)(void *)w->out + start;
            for (size_t x = 0; x < width; x++) out[x] = line[x * channels + c] * scales[c] + offsets[c];
        } else {
            uint8_t *restrict out = w->out + start;
            for (size_t x = 0; x < width; x++) out[x] = line[x * channels + c];
        }
    }
}

TFR_INLINE void store_any(const work *w, size_t row) {
    if (w->channels == 3) store_with(w, row, 3);
    else if (w->channels == 1) store_with(w, row, 1);
    else store_with(w, row, w->channels);
}

static void store_row(const work *w, size_t row) { store_any(w, row); }

#ifdef __x86_64__
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))

AVX2 static void store_row_avx2(const work *w, size_t row) { store_any(w, row); }

/* Return sums + the 8 bytes at `source` * weight. */
AVX2 TFR_INLINE __m256i add_weighted(__m256i sums, const uint8_t *source, __m256i weight) {
    return _mm256_add_epi32(sums, _mm256_mullo_epi32(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)source)), weight));
}

AVX2 TFR_INLINE __m256i to_words(__m256i first, __m256i second) {
    return _mm256_packs_epi32(_mm256_srai_epi32(first, WEIGHT_BITS), _mm256_srai_epi32(second, WEIGHT_BITS));
}

AVX2 TFR_INLINE void across_with(const work *w, size_t taps, uint8_t *upper, uint8_t *lower) {
    const size_t *firsts = w->across.firsts, channels = w->channels, width = w->x.to;
    const int32_t *weights = w->across.weights;
    const uint8_t *pairs = w->pairs;
    for (size_t i = 0; i < width; i++, weights += taps) {
        const uint8_t *source = pairs + 8 * firsts[i];
        __m256i sums = _mm256_set1_epi32(HALF);
        for (size_t k = 0; k < taps; k++) sums = add_weighted(sums, source + 8 * k, _mm256_set1_epi32(weights[k]));
        __m256i words = to_words(sums, sums), bytes = _mm256_packus_epi16(words, words);
        int32_t above = _mm256_extract_epi32(bytes, 0), below = _mm256_extract_epi32(bytes, 4);
        memcpy(upper + i * channels, &above, 4), memcpy(lower + i * channels, &below, 4);
    }
}

AVX2 static void filter_across_avx2(const work *w, uint8_t *upper, uint8_t *lower) {
    switch (w->across.taps) { /* A constant unrolls. After a JPEG's own shrinking, these are the usual ones. */
    case 3: across_with(w, 3, upper, lower); break;
    case 4: across_with(w, 4, upper, lower); break;
    case 5: across_with(w, 5, upper, lower); break;
    case 6: across_with(w, 6, upper, lower); break;
    case 7: across_with(w, 7, upper, lower); break;
    case 8: across_with(w, 8, upper, lower); break;
    default: across_with(w, w->across.taps, upper, lower);
    }
}

AVX2 static void filter_down_avx2(const uint8_t *source, size_t pitch, const int32_t *weights, size_t taps, uint8_t *out,
                                  size_t start, size_t count) {
    for (; start + 32 <= count; start += 32) {
        __m256i half = _mm256_set1_epi32(HALF), sums[4] = {half, half, half, half};
        for (size_t k = 0; k < taps; k++)
            for (size_t part = 0; part < 4; part++)
                sums[part] = add_weighted(sums[part], source + k * pitch + start + 8 * part, _mm256_set1_epi32(weights[k]));
        __m256i bytes = _mm256_packus_epi16(to_words(sums[0], sums[1]), to_words(sums[2], sums[3]));
        _mm256_storeu_si256((void *)(out + start), _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    }
    filter_down(source, pitch, weights, taps, out, start, count);
}
#endif

static void run(const work *w) {
    __typeof__(filter_across) *across = filter_across;
    __typeof__(filter_down) *down = filter_down;
    __typeof__(store_row) *store = store_row;
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) across = filter_across_avx2, down = filter_down_avx2, store = store_row_avx2;
#endif
    size_t out_row = w->x.to * w->channels, pitch = out_row + 4;
    for (size_t row = 0; row < w->y.from; row += 2) {
        pair_rows(w, w->in + row * w->stride, w->in + (row + 1 < w->y.from ? row + 1 : row) * w->stride);
        across(w, w->between + row * pitch, w->between + (row + 1) * pitch);
    }
    bool direct = !w->form->planar && !w->form->floats;
    for (size_t row = 0, taps = w->down.taps; row < w->y.to; row++) {
        uint8_t *line = direct ? w->out + row * out_row : w->line;
        down(w->between + w->down.firsts[row] * pitch, pitch, w->down.weights + row * taps, taps, line, 0, out_row);
        if (!direct) store(w, row);
    }
}

bool tfr_resize(const uint8_t *in, size_t stride, size_t step, void *out, const tfr_form *form, tfr_axis x, tfr_axis y) {
    work w = {.in = in, .out = out, .stride = stride, .step = step, .channels = form->channels, .form = form, .x = x, .y = y};
    w.between = malloc((y.from + 1) * (x.to * w.channels + 4));
    w.pairs = calloc(x.from, 8);
    w.line = malloc(x.to * w.channels);
    bool good = w.between && w.pairs && w.line && make_filter(&w.across, x, form->cubic) && make_filter(&w.down, y, form->cubic);
    if (good) run(&w);
    void *owned[] = {w.between, w.pairs, w.line, w.across.firsts, w.across.weights, w.down.firsts, w.down.weights};
    for (size_t i = 0; i < sizeof owned / sizeof *owned; i++) free(owned[i]);
    return good;
}
