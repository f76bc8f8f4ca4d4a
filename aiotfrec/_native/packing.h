/* Packing rows of tokens into rows of a fixed width, gathering rows, and the schedule of a mix.
 * None of this needs the GIL. */
#ifndef TFR_PACKING_H
#define TFR_PACKING_H

#include "common.h"

/* How many of the bins with one amount of room are tried, when a further column does not fit. */
#define TFR_PROBES 8

/* Put each item, in turn, into the open bin that has the least room in the first column and fits it in all.
 * Of bins with equal room, the one that changed last comes first.
 *
 * Input:    sizes[item * columns + column] is between 0 and widths[column], which is below 2^31.
 * Output:   bins[item]. Bins are numbered as they are opened.
 * Returns:  the number of bins, or -1 if memory ran out.
 */
int64_t tfr_best_fit(const int64_t *sizes, size_t items, const int64_t *widths, size_t columns, int64_t max_segments,
                     int64_t *bins);

/* A run of values in one of several buffers. */
typedef struct {
    int64_t buffer, start, length;
} tfr_segment;

/* Write `rows` packed rows of `width` values: segments[splits[row]:splits[row + 1]], and then zeros.
 *
 * Memory:   `values` has rows * width * value_bytes bytes; `ids` and `positions` have rows * width numbers.
 * Input:    untrusted, but for those sizes, and that splits has rows + 1 entries.
 * Returns:  false, with the output incomplete, if a segment or a row is out of bounds.
 */
bool tfr_fill_packed(const tfr_span *buffers, size_t buffer_count, const tfr_segment *segments, size_t segment_count,
                     const int64_t *splits, size_t rows, size_t width, size_t value_bytes, uint8_t *values,
                     int32_t *ids, int32_t *positions);

/* Copy the rows of `column` that `rows` lists to `out`, which has count * row_bytes bytes.
 *
 * Input:    every row is inside the column.
 */
void tfr_gather(const uint8_t *column, size_t row_bytes, const int64_t *rows, size_t count, uint8_t *out);

/* Choose the source of each row, and bring `lags` up to date. _order/mixing.py gives the rule.
 *
 * Input:    the weights are positive and sum to less than 2^60. The lags sum to 0, and none exceeds 2^62 in size.
 */
void tfr_schedule_mix(const int64_t *weights, int64_t *lags, size_t sources, int64_t *picks, size_t rows);

#endif
