#include "packing.h"

#include <stdlib.h>

/* The open bins, as a stack for each amount of room in the first column. Bin numbers are stored plus one. */
typedef struct {
    size_t *tops, *below;
    uint64_t *filled; /* a bit for each stack that has a bin */
    size_t words;
} stacks;

/* Return the first stack from `level` on that has a bin, or SIZE_MAX. */
static size_t next_level(const stacks *open, size_t level) {
    uint64_t mask = UINT64_MAX << level % 64;
    for (size_t word = level / 64; word < open->words; word++, mask = UINT64_MAX)
        if (open->filled[word] & mask) return word * 64 + (size_t)__builtin_ctzll(open->filled[word] & mask);
    return SIZE_MAX;
}

static bool fits(const int64_t *size, const int64_t *room, size_t columns) {
    for (size_t column = 0; column < columns; column++)
        if (size[column] > room[column]) return false;
    return true;
}

/* Take the best bin for `size` off its stack. Return its number plus one, or 0. */
static size_t take_best(stacks *open, const int64_t *size, const int64_t *rooms, size_t columns) {
    for (size_t level = (size_t)size[0]; (level = next_level(open, level)) != SIZE_MAX; level++) {
        size_t *link = &open->tops[level];
        for (int probe = 0; probe < TFR_PROBES && *link; probe++, link = &open->below[*link - 1]) {
            size_t found = *link;
            if (!fits(size, rooms + (found - 1) * columns, columns)) continue;
            *link = open->below[found - 1];
            if (!open->tops[level]) open->filled[level / 64] &= ~(UINT64_C(1) << level % 64);
            return found;
        }
    }
    return 0;
}

int64_t tfr_best_fit(const int64_t *sizes, size_t items, const int64_t *widths, size_t columns, int64_t max_segments,
                     int64_t *bins) {
    size_t levels = (size_t)widths[0] + 1, words = levels / 64 + 1;
    stacks open = {calloc(levels, sizeof(size_t)), calloc(items + 1, sizeof(size_t)), calloc(words, 8), words};
    int64_t *rooms = calloc((items + 1) * columns, 8), *segments = calloc(items + 1, 8), count = -1;
    if (open.tops && open.below && open.filled && rooms && segments) {
        int64_t *least = rooms + items * columns; /* A bin with less room than any item needs is closed. */
        memcpy(least, widths, columns * 8);
        for (size_t i = 0; i < items * columns; i++)
            if (sizes[i] < least[i % columns]) least[i % columns] = sizes[i];
        count = 0;
        for (size_t item = 0; item < items; item++) {
            const int64_t *size = sizes + item * columns;
            size_t found = take_best(&open, size, rooms, columns), bin = found ? found - 1 : (size_t)count++;
            int64_t *room = rooms + bin * columns;
            for (size_t column = 0; column < columns; column++)
                room[column] = (found ? room[column] : widths[column]) - size[column];
            bins[item] = (int64_t)bin;
            if (++segments[bin] >= max_segments || !fits(least, room, columns)) continue;
            open.below[bin] = open.tops[room[0]];
            open.tops[room[0]] = bin + 1;
            open.filled[room[0] / 64] |= UINT64_C(1) << room[0] % 64;
        }
    }
    free(open.tops), free(open.below), free(open.filled), free(rooms), free(segments);
    return count;
}

/* A group is far larger than the cache, and its segments are short and scattered. */
static void prefetch_segment(const tfr_span *buffers, size_t buffer_count, tfr_segment segment, size_t value_bytes) {
    if ((size_t)segment.buffer >= buffer_count) return;
    size_t start = (size_t)segment.start * value_bytes, size = (size_t)segment.length * value_bytes;
    for (size_t at = 0; at < size && at < 16384; at += 64) tfr_prefetch(buffers[segment.buffer].data, start + at);
}

bool tfr_fill_packed(const tfr_span *buffers, size_t buffer_count, const tfr_segment *segments, size_t segment_count,
                     const int64_t *splits, size_t rows, size_t width, size_t value_bytes, uint8_t *values,
                     int32_t *ids, int32_t *positions) {
    for (size_t row = 0; row < rows; row++, values += width * value_bytes, ids += width, positions += width) {
        size_t first = (size_t)splits[row], last = (size_t)splits[row + 1], used = 0;
        if (last > segment_count) return false;
        for (size_t s = first; s < last; s++) {
            size_t buffer = (size_t)segments[s].buffer, start = (size_t)segments[s].start;
            size_t length = (size_t)segments[s].length;
            if (!length) continue;
            if (buffer >= buffer_count || length > width - used) return false;
            if (value_bytes) {
                size_t available = buffers[buffer].size / value_bytes;
                if (start > available || length > available - start) return false;
                memcpy(values + used * value_bytes, buffers[buffer].data + start * value_bytes, length * value_bytes);
            }
            if (s + 1 < segment_count) prefetch_segment(buffers, buffer_count, segments[s + 1], value_bytes);
            int32_t id = (int32_t)(s - first + 1), count = (int32_t)length;
            for (int32_t i = 0; i < count; i++) ids[used + (size_t)i] = id;
            for (int32_t i = 0; i < count; i++) positions[used + (size_t)i] = i;
            used += length;
        }
        memset(values + used * value_bytes, 0, (width - used) * value_bytes);
        memset(ids + used, 0, (width - used) * 4);
        memset(positions + used, 0, (width - used) * 4);
    }
    return true;
}

TFR_INLINE void copy_rows(const uint8_t *column, size_t row_bytes, const int64_t *rows, size_t count, uint8_t *out) {
    for (size_t i = 0; i < count; i++) memcpy(out + i * row_bytes, column + (size_t)rows[i] * row_bytes, row_bytes);
}

void tfr_gather(const uint8_t *column, size_t row_bytes, const int64_t *rows, size_t count, uint8_t *out) {
    switch (row_bytes) { /* A constant makes the copy one instruction. */
    case 0: break;
    case 4: copy_rows(column, 4, rows, count, out); break;
    case 8: copy_rows(column, 8, rows, count, out); break;
    default: copy_rows(column, row_bytes, rows, count, out);
    }
}

void tfr_schedule_mix(const int64_t *weights, int64_t *lags, size_t sources, int64_t *picks, size_t rows) {
    int64_t total = 0;
    for (size_t source = 0; source < sources; source++) total += weights[source];
    for (size_t row = 0; row < rows; row++) {
        size_t best = sources;
        for (size_t source = 0; source < sources; source++) {
            if ((lags[source] += weights[source]) <= 0) continue;
            if (best == sources ||
                (__int128)(total - lags[source]) * weights[best] < (__int128)(total - lags[best]) * weights[source])
                best = source;
        }
        if (best == sources) best = 0; /* Only if the lags do not sum to 0. */
        lags[best] -= total;
        picks[row] = (int64_t)best;
    }
}
